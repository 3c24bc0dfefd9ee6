"""A route file for the first two hosts of a lab or a simulated cluster."""


def route_file(lid, sl=0):
    """What OpenSM's plug-in would write if host2 were at this LID."""
    block = f"# LID  : SL : MTU : RATE\n0x000B : 0  : 4   : 3\n0x{lid:04X} : {sl}  : 4   : 3\n\n"
    return (
        f'Channel Adapter 0x0200000000000101, base LID 11, "host1", port 1\n{block}'
        f'Channel Adapter 0x0200000000000201, base LID {lid}, "host2", port 1\n{block}'
    )
