// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * An InfiniBand port with no wire behind it, for what ibwire's adapters lack: a driver's own QP
 * and attributes, and an interface that can be detached. The captures in fixtures/ were made on it.
 * Every send is refused, and there are no user verbs. See ../README.md.
 */
#include <linux/debugfs.h>
#include <linux/module.h>
#include <linux/netdevice.h>
#include <net/netlink.h>
#include <rdma/ib_mad.h>
#include <rdma/ib_sa.h>
#include <rdma/ib_verbs.h>
#include <rdma/rdma_netlink.h>

#define NODE_GUID	0x0200000000000100ULL
#define PORT_GUID	(NODE_GUID + 1)
#define SUBNET_PREFIX	0xfe80000000000000ULL
#define SM_LID		1
#define PORT_LID	2
#define RECEIVES	256
#define DRIVER_QP_TYPE	IB_QPT_RESERVED1

static bool driver_details;
module_param(driver_details, bool, 0444);
MODULE_PARM_DESC(driver_details, "own a driver QP, and report driver attributes");

static const u16 pkeys[] = { 0xffff, 0x8001 };

struct dummy { struct ib_device ib; };
struct dummy_pd { struct ib_pd ib; };
struct dummy_cq { struct ib_cq ib; bool flushing; int posted; u64 wr_ids[RECEIVES]; };
struct dummy_qp { struct ib_qp ib; };
struct dummy_ah { struct ib_ah ib; };

static struct dummy *dummy;
static struct device *parent;
static struct dentry *folder;
static struct ib_qp *driver_qp;
static atomic_t sa_path_queries;
static atomic_t last_qpn = ATOMIC_INIT(1);

static int query_device(struct ib_device *dev, struct ib_device_attr *attr, struct ib_udata *udata)
{
	*attr = (struct ib_device_attr) {
		.sys_image_guid = dev->node_guid,
		.kernel_cap_flags = IBK_LOCAL_DMA_LKEY,
		.max_qp = 1024, .max_cq = 1024, .max_pd = 1024, .max_ah = 1024,
		.max_qp_wr = 4096, .max_cqe = 16384,
		.max_send_sge = 32, .max_recv_sge = 32,
		.max_pkeys = ARRAY_SIZE(pkeys),
	};
	return 0;
}

static int query_port(struct ib_device *dev, u32 port, struct ib_port_attr *attr)
{
	*attr = (struct ib_port_attr) {
		.state = IB_PORT_ACTIVE, .phys_state = IB_PORT_PHYS_STATE_LINK_UP,
		.subnet_prefix = SUBNET_PREFIX, .lid = PORT_LID, .sm_lid = SM_LID,
		.max_mtu = IB_MTU_4096, .active_mtu = IB_MTU_2048,
		.active_width = IB_WIDTH_4X, .active_speed = IB_SPEED_QDR,
		.gid_tbl_len = 1, .pkey_tbl_len = ARRAY_SIZE(pkeys),
	};
	return 0;
}

static int get_port_immutable(struct ib_device *dev, u32 port, struct ib_port_immutable *fixed)
{
	fixed->gid_tbl_len = 1;
	fixed->pkey_tbl_len = ARRAY_SIZE(pkeys);
	fixed->core_cap_flags = RDMA_CORE_PORT_IBA_IB;
	fixed->max_mad_size = IB_MGMT_MAD_SIZE;
	return 0;
}

static int query_gid(struct ib_device *dev, u32 port, int index, union ib_gid *gid)
{
	gid->global.subnet_prefix = cpu_to_be64(SUBNET_PREFIX);
	gid->global.interface_id = cpu_to_be64(PORT_GUID);
	return 0;
}

static int query_pkey(struct ib_device *dev, u32 port, u16 index, u16 *pkey)
{
	if (index >= ARRAY_SIZE(pkeys))
		return -EINVAL;
	*pkey = pkeys[index];
	return 0;
}

static int create_qp(struct ib_qp *qp, struct ib_qp_init_attr *init, struct ib_udata *udata)
{
	if (init->qp_type == IB_QPT_SMI)
		qp->qp_num = 0;
	else if (init->qp_type == IB_QPT_GSI)
		qp->qp_num = 1;
	else
		qp->qp_num = atomic_inc_return(&last_qpn);
	return 0;
}

static int query_qp(struct ib_qp *qp, struct ib_qp_attr *attr, int mask,
		    struct ib_qp_init_attr *init)
{
	*attr = (struct ib_qp_attr) { .qp_state = IB_QPS_RTS, .port_num = 1 };
	return 0;
}

/* The SA client makes no query unless its address handle names an SM. */
static int query_ah(struct ib_ah *ah, struct rdma_ah_attr *attr)
{
	*attr = (struct rdma_ah_attr) { .type = RDMA_AH_ATTR_TYPE_IB, .port_num = 1 };
	rdma_ah_set_dlid(attr, SM_LID);
	return 0;
}

/* Counts the path queries that the kernel wanted to put to the SA itself. */
static int post_send(struct ib_qp *qp, const struct ib_send_wr *wr, const struct ib_send_wr **bad)
{
	if (qp->qp_type == IB_QPT_GSI) {
		struct ib_mad_hdr *mad = ib_virt_dma_to_ptr(wr->sg_list[0].addr);

		if (mad->mgmt_class == IB_MGMT_CLASS_SUBN_ADM &&
		    be16_to_cpu(mad->attr_id) == IB_SA_ATTR_PATH_REC)
			atomic_inc(&sa_path_queries);
	}
	*bad = wr;
	return -ENETDOWN;
}

/* IPoIB's receives are flushed when it stops, or it would wait five seconds for them. */
static int post_recv(struct ib_qp *qp, const struct ib_recv_wr *wr, const struct ib_recv_wr **bad)
{
	struct dummy_cq *cq = container_of(qp->recv_cq, struct dummy_cq, ib);

	for (; wr && qp->qp_type == IB_QPT_UD && cq->posted < RECEIVES; wr = wr->next)
		cq->wr_ids[cq->posted++] = wr->wr_id;
	return 0;
}

static int modify_qp(struct ib_qp *qp, struct ib_qp_attr *attr, int mask, struct ib_udata *udata)
{
	if (qp->qp_type == IB_QPT_UD && mask & IB_QP_STATE)
		container_of(qp->recv_cq, struct dummy_cq, ib)->flushing = attr->qp_state == IB_QPS_ERR;
	return 0;
}

static int poll_cq(struct ib_cq *ib, int count, struct ib_wc *wc)
{
	struct dummy_cq *cq = container_of(ib, struct dummy_cq, ib);
	int done = 0;

	while (cq->flushing && cq->posted && done < count)
		wc[done++] = (struct ib_wc) {
			.wr_id = cq->wr_ids[--cq->posted], .status = IB_WC_WR_FLUSH_ERR,
		};
	return done;
}

static struct ib_mr *get_dma_mr(struct ib_pd *pd, int access)
{
	return ERR_PTR(-EOPNOTSUPP);
}

static struct ib_mr *reg_user_mr(struct ib_pd *pd, u64 start, u64 length, u64 iova, int access,
				 struct ib_udata *udata)
{
	return ERR_PTR(-EOPNOTSUPP);
}

/* One of each kind of driver attribute, and enough of them to fill more than a line. */
static int put_driver_attributes(struct sk_buff *msg)
{
	struct nlattr *table;

	if (!driver_details)
		return 0;
	table = nla_nest_start(msg, RDMA_NLDEV_ATTR_DRIVER);
	if (!table ||
	    rdma_nl_put_driver_string(msg, "wire", "none") ||
	    rdma_nl_put_driver_u32(msg, "depth", 128) ||
	    rdma_nl_put_driver_u32_hex(msg, "flags", 0x2a) ||
	    rdma_nl_put_driver_u64(msg, "refused_sends", 1234567) ||
	    rdma_nl_put_driver_u64_hex(msg, "doorbell_address", 0xfeed000) ||
	    rdma_nl_put_driver_u32(msg, "last", 1))
		return -EMSGSIZE;
	nla_nest_end(msg, table);
	return 0;
}

static int fill_res_cq_entry(struct sk_buff *msg, struct ib_cq *cq)
{
	return put_driver_attributes(msg);
}

/* The core has already put the low byte of the type. Readers take the later attribute. */
static int fill_res_qp_entry(struct sk_buff *msg, struct ib_qp *qp)
{
	if (qp->qp_type == DRIVER_QP_TYPE &&
	    (nla_put_u8(msg, RDMA_NLDEV_ATTR_RES_TYPE, IB_QPT_DRIVER) ||
	     nla_put_string(msg, RDMA_NLDEV_ATTR_RES_SUBTYPE, "REG_UMR")))
		return -EMSGSIZE;
	return put_driver_attributes(msg);
}

/* Verbs that the core insists on, and that have nothing to do here. */
#define IDLE(name, ...) static int idle_##name(__VA_ARGS__) { return 0; }
IDLE(pd, struct ib_pd *pd, struct ib_udata *udata)
IDLE(dereg_mr, struct ib_mr *mr, struct ib_udata *udata)
IDLE(create_ah, struct ib_ah *ah, struct rdma_ah_init_attr *init, struct ib_udata *udata)
IDLE(destroy_ah, struct ib_ah *ah, u32 flags)
IDLE(create_cq, struct ib_cq *cq, const struct ib_cq_init_attr *init, struct uverbs_attr_bundle *b)
IDLE(destroy_cq, struct ib_cq *cq, struct ib_udata *udata)
IDLE(notify_cq, struct ib_cq *cq, enum ib_cq_notify_flags flags)
IDLE(destroy_qp, struct ib_qp *qp, struct ib_udata *udata)
IDLE(modify_port, struct ib_device *dev, u32 port, int mask, struct ib_port_modify *change)

static const struct ib_device_ops ops = {
	.owner = THIS_MODULE,
	.query_device = query_device, .query_port = query_port, .modify_port = idle_modify_port,
	.get_port_immutable = get_port_immutable,
	.query_gid = query_gid, .query_pkey = query_pkey,
	.alloc_pd = idle_pd, .dealloc_pd = idle_pd,
	.get_dma_mr = get_dma_mr, .reg_user_mr = reg_user_mr, .dereg_mr = idle_dereg_mr,
	.create_ah = idle_create_ah, .query_ah = query_ah, .destroy_ah = idle_destroy_ah,
	.create_cq = idle_create_cq, .destroy_cq = idle_destroy_cq,
	.poll_cq = poll_cq, .req_notify_cq = idle_notify_cq,
	.create_qp = create_qp, .query_qp = query_qp,
	.modify_qp = modify_qp, .destroy_qp = idle_destroy_qp,
	.post_send = post_send, .post_recv = post_recv,
	.fill_res_cq_entry = fill_res_cq_entry, .fill_res_qp_entry = fill_res_qp_entry,
	INIT_RDMA_OBJ_SIZE(ib_pd, dummy_pd, ib),
	INIT_RDMA_OBJ_SIZE(ib_cq, dummy_cq, ib),
	INIT_RDMA_OBJ_SIZE(ib_qp, dummy_qp, ib),
	INIT_RDMA_OBJ_SIZE(ib_ah, dummy_ah, ib),
};

/* Index 0 names no interface, and so detaches. */
static int set_netdev(void *unused, u64 index)
{
	struct net_device *netdev = dev_get_by_index(&init_net, index);
	int err = ib_device_set_netdev(&dummy->ib, netdev, 1);

	dev_put(netdev);
	return err;
}
DEFINE_DEBUGFS_ATTRIBUTE(netdev_file, NULL, set_netdev, "%llu\n");

static struct ib_qp *create_driver_qp(void)
{
	struct ib_qp_init_attr init = { .qp_type = DRIVER_QP_TYPE, .port_num = 1 };
	struct ib_pd *pd = ib_alloc_pd(&dummy->ib, 0);
	struct ib_qp *qp;

	if (IS_ERR(pd))
		return ERR_CAST(pd);
	qp = ib_create_qp(pd, &init);
	if (IS_ERR(qp))
		ib_dealloc_pd(pd);
	return qp;
}

static void destroy_driver_qp(void)
{
	struct ib_pd *pd = driver_qp->pd;

	ib_destroy_qp(driver_qp);
	ib_dealloc_pd(pd);
}

static int __init dummy_init(void)
{
	int err = -ENOMEM;

	parent = root_device_register("dummy_ib");
	if (IS_ERR(parent))
		return PTR_ERR(parent);
	dummy = ib_alloc_device(dummy, ib);
	if (!dummy)
		goto no_device;
	dummy->ib.dev.parent = parent;
	dummy->ib.node_type = RDMA_NODE_IB_CA;
	dummy->ib.node_guid = cpu_to_be64(NODE_GUID);
	dummy->ib.phys_port_cnt = 1;
	dummy->ib.num_comp_vectors = 1;
	strscpy(dummy->ib.node_desc, "dummy_ib");
	ib_set_device_ops(&dummy->ib, &ops);
	err = ib_register_device(&dummy->ib, "dummy_ib%d", NULL);
	if (err)
		goto not_registered;
	driver_qp = driver_details ? create_driver_qp() : NULL;
	err = PTR_ERR_OR_ZERO(driver_qp);
	if (err)
		goto no_driver_qp;

	folder = debugfs_create_dir("dummy_ib", NULL);
	debugfs_create_atomic_t("sa_path_queries", 0400, folder, &sa_path_queries);
	debugfs_create_file_unsafe("netdev", 0200, folder, NULL, &netdev_file);
	return 0;

no_driver_qp:
	ib_unregister_device(&dummy->ib);
not_registered:
	ib_dealloc_device(&dummy->ib);
no_device:
	root_device_unregister(parent);
	return err;
}

static void __exit dummy_exit(void)
{
	debugfs_remove(folder);
	if (driver_qp)
		destroy_driver_qp();
	ib_unregister_device(&dummy->ib);
	ib_dealloc_device(&dummy->ib);
	root_device_unregister(parent);
}

module_init(dummy_init);
module_exit(dummy_exit);
MODULE_DESCRIPTION("InfiniBand port without a wire, for tests");
MODULE_LICENSE("Dual MIT/GPL");
