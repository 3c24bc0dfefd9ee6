/*
 * Preloaded in the guest. The C daemon exits unless it finds an InfiniBand
 * port, so this shows Soft-RoCE's as one that is down.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>

#include <infiniband/verbs.h>

static int query_port(struct ibv_context *context, uint8_t port,
		      struct ibv_port_attr *attributes, size_t size)
{
	memset(attributes, 0, size);
	attributes->link_layer = IBV_LINK_LAYER_INFINIBAND;
	attributes->state = IBV_PORT_DOWN;
	return 0;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	typeof(ibv_open_device) *real = dlvsym(RTLD_NEXT, "ibv_open_device", "IBVERBS_1.1");
	struct ibv_context *context = real(device);

	if (context)
		verbs_get_ctx(context)->query_port = query_port;
	return context;
}
