/* SPDX-License-Identifier: GPL-2.0 OR MIT */
/* Software InfiniBand adapters, switches and cables, for tests. See ../README.md. */
#ifndef IBWIRE_H
#define IBWIRE_H

#define pr_fmt(fmt) "ibwire: " fmt

#include <rdma/ib_mad.h>
#include <rdma/ib_smi.h>
#include <rdma/ib_verbs.h>

#define SWITCHES	4
#define SWITCH_PORTS	31	/* with port 0, a multicast entry fits 32 bits */
#define ADAPTER_PORTS	2
#define PKEYS		128
#define GIDS		8
#define UNICAST_LIDS	0xc000
#define MULTICAST_LIDS	1024
#define PERMISSIVE_LID	0xffff
#define MULTICAST_QPN	0xffffff
#define PAYLOAD_BYTES	4096
#define SGES		32
#define VENDOR_ID	0x020000	/* locally administered */
#define DEFAULT_PREFIX	0xfe80000000000000ULL

/* Each port's counters, under the names that the file "ports" shows. */
#define COUNTERS(X) \
	X(sent) X(received) X(path_queries_qp1) X(path_queries_user) X(joins) X(leaves) \
	X(no_link) X(no_route) X(wrong_lid) X(wrong_gid) X(wrong_pkey) X(wrong_qkey) \
	X(wrong_peer) X(wrong_sl) X(wrong_size) X(no_qp) X(no_buffer) X(lost)
#define AS_ENUM(name) COUNT_##name,
enum wire_counter { COUNTERS(AS_ENUM) COUNTER_KINDS };

struct wire_port {
	struct wire_node *node;
	struct wire_port *peer;		/* the other end, while the cable is in */
	struct wire_port *socket;	/* the other end, even while it is pulled */
	u8 number;
	u64 guid;
	struct ib_port_info info;
	__be16 pkeys[PKEYS];
	u8 sl_to_vl[8];
	u8 arbitration[4][IB_SMP_DATA_SIZE];
	unsigned int lose_every, since_loss;
	unsigned long counters[COUNTER_KINDS];
};

struct wire_node {
	bool is_switch;
	u64 guid;
	char description[IB_DEVICE_NODE_DESC_MAX];
	u8 port_count;
	struct wire_port *ports;	/* by number; an adapter does not use 0 */
};

struct wire_switch {
	struct wire_node node;
	struct wire_port ports[SWITCH_PORTS + 1];
	u8 info[IB_SMP_DATA_SIZE];
	u8 unicast[UNICAST_LIDS];
	u32 multicast[MULTICAST_LIDS];
};

struct wire_adapter {
	struct ib_device ib;
	struct wire_node node;
	struct wire_port ports[ADAPTER_PORTS + 1];
	struct list_head link, qps, mrs, groups;
	struct device *parent;
	bool registered;
	u32 last_qpn, last_key;
};

/* The fields of a datagram's headers that matter here. */
struct wire_packet {
	u16 slid, dlid, pkey;
	u8 sl;
	bool global, solicited, has_immediate;
	struct ib_grh grh;
	u32 source_qp, dest_qp, qkey;
	__be32 immediate;
	u32 length;
	void *data;
};

/* Guards everything: a packet is sent, switched and received in one step. */
extern spinlock_t wire_lock;

#define adapter_of(port) container_of((port)->node, struct wire_adapter, node)
#define switch_of(port) container_of((port)->node, struct wire_switch, node)
#define to_adapter(device) container_of(device, struct wire_adapter, ib)

static inline u8 port_state(const struct wire_port *port)
{
	return port->info.linkspeed_portstate & 0xf;
}

static inline u16 port_lid(const struct wire_port *port)
{
	return be16_to_cpu(port->info.lid);
}

static inline u16 port_path_mask(const struct wire_port *port)
{
	return (1 << (port->info.mkeyprot_resv_lmc & 7)) - 1;
}

static inline enum ib_mtu port_mtu(const struct wire_port *port)
{
	return port->info.neighbormtu_mastersmsl >> 4;
}

static inline bool pkeys_match(u16 one, u16 other)
{
	return (one & 0x7fff) && !((one ^ other) & 0x7fff) && ((one | other) & 0x8000);
}

/* path_query.c */
void path_query_init(struct dentry *folder);
void path_query_exit(void);

/* sma.c */
void sma_init_node(struct wire_node *node, struct wire_port *ports, u8 count, u64 guid);
void sma_init_switch(struct wire_switch *sw, int number);
void sma_answer(struct wire_port *port, struct ib_smp *smp);
void sma_set_capabilities(struct wire_port *port, u32 set, u32 clear);
void sma_plug(struct wire_port *port);
void sma_pull(struct wire_port *port);

/* wire.c */
extern const char *const wire_counter_names[];
void wire_drop(struct wire_port *port, enum wire_counter why, const struct wire_packet *packet);
struct wire_port *wire_route(struct wire_port *from, const struct wire_packet *packet);
void wire_send(struct wire_port *from, struct wire_packet *packet);

/* verbs.c */
void verbs_init(struct wire_adapter *adapter);
void verbs_receive(struct wire_port *port, const struct wire_packet *packet);
void verbs_event(struct wire_port *port, enum ib_event_type type);

#endif
