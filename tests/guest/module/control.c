// SPDX-License-Identifier: GPL-2.0 OR MIT
/* The files in /sys/kernel/debug/ibwire, which build the fabric and show its counters. */
#include "ibwire.h"

#include <linux/debugfs.h>
#include <linux/module.h>

static DEFINE_MUTEX(control_lock);
static LIST_HEAD(adapters);
static struct wire_switch *switches;
static struct dentry *folder;

static struct wire_adapter *find_adapter(const char *name)
{
	struct wire_adapter *adapter;

	list_for_each_entry(adapter, &adapters, link)
		if (!strcmp(dev_name(&adapter->ib.dev), name))
			return adapter;
	return NULL;
}

static int add_adapter(const char *name, unsigned int number, unsigned int ports)
{
	struct wire_adapter *adapter;
	int err;

	if (!number || number > 0xfff || !ports || ports > ADAPTER_PORTS)
		return -EINVAL;
	adapter = ib_alloc_device(wire_adapter, ib);
	if (!adapter)
		return -ENOMEM;
	adapter->parent = root_device_register(name);
	err = PTR_ERR_OR_ZERO(adapter->parent);
	if (err)
		goto no_parent;
	adapter->ib.dev.parent = adapter->parent;
	strscpy(adapter->node.description, name);
	sma_init_node(&adapter->node, adapter->ports, ports, 0x0200000000000000ULL + (number << 8));
	verbs_init(adapter);
	err = ib_register_device(&adapter->ib, name, NULL);
	if (err)
		goto not_registered;
	adapter->registered = true;
	list_add_tail(&adapter->link, &adapters);
	return 0;

not_registered:
	root_device_unregister(adapter->parent);
no_parent:
	ib_dealloc_device(&adapter->ib);
	return err;
}

static void free_socket(struct wire_port *port)
{
	sma_pull(port);
	if (port->socket)
		port->socket->socket = NULL;
	port->socket = NULL;
}

/* As when a driver is unloaded, the link outlives the device's users. */
static void remove_adapter(struct wire_adapter *adapter)
{
	struct device *parent = adapter->parent;

	scoped_guard(spinlock_irqsave, &wire_lock)
		adapter->registered = false;
	ib_unregister_device(&adapter->ib);
	scoped_guard(spinlock_irqsave, &wire_lock)
		for (int number = 1; number <= adapter->node.port_count; number++)
			free_socket(&adapter->ports[number]);
	list_del(&adapter->link);
	ib_dealloc_device(&adapter->ib);
	root_device_unregister(parent);
}

/* Switch 0 means the one that the cable was last in. */
static int plug(struct wire_port *port, unsigned int number)
{
	struct wire_switch *sw;

	if (number > SWITCHES || (!number && !port->socket))
		return -EINVAL;
	sw = number ? &switches[number - 1] : switch_of(port->socket);
	if (port->socket && switch_of(port->socket) != sw)
		free_socket(port);
	for (int i = 1; i <= SWITCH_PORTS && !port->socket; i++)
		if (!sw->ports[i].socket) {
			port->socket = &sw->ports[i];
			port->socket->socket = port;
		}
	if (!port->socket)
		return -ENOSPC;
	sma_plug(port);
	return 0;
}

static int obey(const char *line)
{
	unsigned int first = 0, second = 0;
	struct wire_adapter *adapter;
	char verb[8], name[32];
	struct wire_port *port;

	guard(mutex)(&control_lock);
	if (sscanf(line, "%7s %31s %u %u", verb, name, &first, &second) < 2)
		return -EINVAL;
	if (!strcmp(verb, "add"))
		return find_adapter(name) ? -EEXIST : add_adapter(name, first, second ?: 1);
	adapter = find_adapter(name);
	if (!adapter || first > adapter->node.port_count)
		return -ENODEV;
	if (!strcmp(verb, "remove")) {
		remove_adapter(adapter);
		return 0;
	}

	port = &adapter->ports[first ?: 1];
	guard(spinlock_irqsave)(&wire_lock);
	if (!strcmp(verb, "plug"))
		return plug(port, second);
	if (!strcmp(verb, "pull"))
		sma_pull(port);
	else if (!strcmp(verb, "lose"))
		port->lose_every = second;
	else
		return -EINVAL;
	return 0;
}

static ssize_t control_write(struct file *file, const char __user *data, size_t size, loff_t *pos)
{
	char line[80] = "";

	if (size >= sizeof(line))
		return -EINVAL;
	if (copy_from_user(line, data, size))
		return -EFAULT;
	return obey(line) ?: size;
}

static const struct file_operations control_fops = { .owner = THIS_MODULE, .write = control_write };

static int ports_show(struct seq_file *file, void *unused)
{
	static const char *const states[] = { "", "DOWN", "INIT", "ARMED", "ACTIVE" };
	struct wire_adapter *adapter;

	guard(mutex)(&control_lock);
	guard(spinlock_irqsave)(&wire_lock);
	list_for_each_entry(adapter, &adapters, link)
		for (int number = 1; number <= adapter->node.port_count; number++) {
			struct wire_port *port = &adapter->ports[number];

			seq_printf(file, "%s %d %s %s lid=%u", dev_name(&adapter->ib.dev), number,
				   port->peer ? port->peer->node->description : "-",
				   states[port_state(port)], port_lid(port));
			for (int kind = 0; kind < COUNTER_KINDS; kind++)
				if (port->counters[kind])
					seq_printf(file, " %s=%lu", wire_counter_names[kind],
						   port->counters[kind]);
			seq_putc(file, '\n');
		}
	return 0;
}
DEFINE_SHOW_ATTRIBUTE(ports);

static int __init ibwire_init(void)
{
	switches = kvcalloc(SWITCHES, sizeof(*switches), GFP_KERNEL);
	if (!switches)
		return -ENOMEM;
	for (int i = 0; i < SWITCHES; i++)
		sma_init_switch(&switches[i], i + 1);
	folder = debugfs_create_dir("ibwire", NULL);
	debugfs_create_file("control", 0200, folder, NULL, &control_fops);
	debugfs_create_file("ports", 0400, folder, NULL, &ports_fops);
	path_query_init(folder);
	return 0;
}

static void __exit ibwire_exit(void)
{
	debugfs_remove(folder);
	path_query_exit();
	while (!list_empty(&adapters))
		remove_adapter(list_first_entry(&adapters, struct wire_adapter, link));
	kvfree(switches);
}

module_init(ibwire_init);
module_exit(ibwire_exit);
MODULE_DESCRIPTION("Software InfiniBand adapters and switches, for tests");
MODULE_LICENSE("Dual MIT/GPL");
