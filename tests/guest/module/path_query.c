// SPDX-License-Identifier: GPL-2.0 OR MIT
/* The file "resolve", through which a test asks for a path as IPoIB, SRP and rdma_cm do. */
#include "ibwire.h"

#include <linux/debugfs.h>
#include <linux/module.h>
#include <rdma/ib_sa.h>

#define RECORD_BYTES	64
#define SA_TIMEOUT_MS	20000	/* OpenSM shares an emulated processor with everything else */

static struct ib_sa_client sa_client;

struct question {
	char device[IB_DEVICE_NAME_MAX];
	__be64 comp_mask;
	u8 record[RECORD_BYTES];
};

struct answer {
	struct completion done;
	char *json;
	size_t length;
};

#define SAY(a, ...) \
	((a)->length += scnprintf((a)->json + (a)->length, \
				  SIMPLE_TRANSACTION_LIMIT - (a)->length, __VA_ARGS__))

static void answered(int status, struct sa_path_rec *paths, unsigned int count, void *context)
{
	struct answer *answer = context;

	SAY(answer, "{\"status\": %d, \"paths\": [", status);
	for (unsigned int i = 0; !status && i < count; i++) {
		u8 record[RECORD_BYTES] = {};

		ib_sa_pack_path(&paths[i], record);
		SAY(answer, "%s{\"flags\": %u, \"record\": \"%*phN\"}", i ? ", " : "",
		    paths[i].flags, RECORD_BYTES, record);
	}
	SAY(answer, "]}\n");
	complete(&answer->done);
}

/* One query for each open file: the write blocks until the kernel has its result. */
static ssize_t resolve_write(struct file *file, const char __user *data, size_t size, loff_t *pos)
{
	struct sa_path_rec wanted = { .rec_type = SA_PATH_REC_TYPE_IB };
	struct answer answer = {};
	struct ib_sa_query *query;
	struct question question;
	struct ib_device *device;
	int id;

	if (size != sizeof(question))
		return -EINVAL;
	answer.json = simple_transaction_get(file, data, size);
	if (IS_ERR(answer.json))
		return PTR_ERR(answer.json);
	memcpy(&question, answer.json, size);
	ib_sa_unpack_path(question.record, &wanted);

	question.device[sizeof(question.device) - 1] = 0;
	device = ib_device_get_by_name(question.device, RDMA_DRIVER_UNKNOWN);
	if (!device)
		return -ENODEV;

	init_completion(&answer.done);
	id = ib_sa_path_rec_get(&sa_client, device, 1, &wanted, question.comp_mask, SA_TIMEOUT_MS,
				GFP_KERNEL, answered, &answer, &query);
	ib_device_put(device);
	if (id < 0)
		answered(id, NULL, 0, &answer);
	if (wait_for_completion_killable(&answer.done)) {
		if (id >= 0)
			ib_sa_cancel_query(id, query);
		wait_for_completion(&answer.done);
	}
	simple_transaction_set(file, answer.length);
	return size;
}

static const struct file_operations resolve_file = {
	.owner = THIS_MODULE,
	.write = resolve_write,
	.read = simple_transaction_read,
	.release = simple_transaction_release,
};

void path_query_init(struct dentry *folder)
{
	ib_sa_register_client(&sa_client);
	debugfs_create_file("resolve", 0600, folder, NULL, &resolve_file);
}

void path_query_exit(void)
{
	ib_sa_unregister_client(&sa_client);
}
