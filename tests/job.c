/*
 * A job that stays connected to the ACM service, as librdmacm does, and dies
 * of SIGPIPE if the service hangs up. For each IP address on standard input it
 * prints the DLID that rdma_getaddrinfo() obtains, or 0 if there is no route.
 */
#include <arpa/inet.h>
#include <signal.h>
#include <stdio.h>

#include <rdma/rdma_cma.h>

int main(void)
{
	struct rdma_addrinfo hints = { .ai_port_space = RDMA_PS_TCP, .ai_qp_type = IBV_QPT_RC };
	struct rdma_addrinfo *info;
	char address[64];

	signal(SIGPIPE, SIG_DFL);
	while (scanf("%63s", address) == 1) {
		if (rdma_getaddrinfo(address, "7471", &hints, &info)) {
			perror("rdma_getaddrinfo");
			return 2;
		}
		const struct ibv_path_data *route = info->ai_route;

		printf("%u\n", info->ai_route_len ? ntohs(route->path.dlid) : 0);
		fflush(stdout);
		rdma_freeaddrinfo(info);
	}
	return 0;
}
