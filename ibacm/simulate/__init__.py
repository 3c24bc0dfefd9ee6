"""`ibacm --simulate`, and the made-up machine that each of its daemons runs on."""
