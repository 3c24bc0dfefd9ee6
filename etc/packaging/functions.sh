# Shared by the scripts of the deb and the rpm.

systemd_runs_here() {
    [ -d /run/systemd/system ] && ! in_chroot
}

# An image's /run may be the build host's. Without /proc this is true too.
in_chroot() {
    [ "$(stat -Lc %d:%i /proc/1/root/ 2>/dev/null)" != "$(stat -c %d:%i /)" ]
}

# True also for a daemon that was started by hand, but not for one in a container.
daemon_runs() {
    for comm in $(grep -lsx ibacm /proc/[0-9]*/comm); do
        [ ! "${comm%comm}root/run" -ef /run ] || return 0
    done
    return 1
}

say() {
    printf '@name@: %s\n' "$@" >&2
}

# set_until_reboot NAME SECTION SETTING
set_until_reboot() {
    mkdir -p /run/systemd/system/ibacm.service.d
    printf '[%s]\n%s\n' "$2" "$3" >"/run/systemd/system/ibacm.service.d/$1.conf"
}

# Before version 240, systemd applies a new WatchdogSec to the old daemon, and so kills it.
protect_old_daemon_from_watchdog() {
    if systemd_runs_here && daemon_runs &&
        [ "$(systemctl --version | sed -n '1s/^systemd \([0-9]*\).*/\1/p')" -lt 240 ]; then
        set_until_reboot no-watchdog Service WatchdogSec=0
    fi
}

# What `ibacm --install-files` wrote would hide the package's units and man pages.
remove_installed_files() {
    for file in /etc/systemd/system/ibacm.service.d/zz-python-ibacm.conf \
        /etc/systemd/system/ibacm.socket.d/00-python-ibacm.conf \
        /usr/local/lib/systemd/system/ibacm.service /usr/local/lib/systemd/system/ibacm.socket \
        /usr/local/share/man/man[158]/*acm*; do
        if [ -f "$file" ] && head -n 1 "$file" | grep -q 'Written by .ibacm --install-files'; then
            rm "$file"
            say "removed $file"
        fi
    done
    for link in /etc/systemd/system/*.wants/ibacm.*; do
        if [ -L "$link" ] && [ ! -e "$link" ]; then
            ln -sfn "@units@/${link##*/}" "$link"
        fi
    done
}

print_logrotate_rule() {
    cat <<'END'
@logrotate@END
}

# The package does not ship this file, since logrotate fails on a log that two rules name.
add_logrotate_rule() {
    [ ! -e /etc/logrotate.d/ibacm ] || return 0
    for rule in /etc/logrotate.d/*; do
        case ${rule##*/} in ibacm[.~]*) continue ;; esac
        ! grep -qs '^[^#]*/var/log/ibacm\.log' "$rule" || return 0
    done
    mkdir -p /etc/logrotate.d
    print_logrotate_rule >/etc/logrotate.d/ibacm
}

# A rule that the site wrote or changed stays.
remove_logrotate_rule() {
    if [ "$(cat /etc/logrotate.d/ibacm 2>/dev/null)" = "$(print_logrotate_rule)" ]; then
        rm /etc/logrotate.d/ibacm
    fi
}

# The launchers try the same programs.
has_python() {
    for python in /usr/bin/python3 /usr/bin/python3.9 /usr/bin/python3.[12][0-9]; do
        ! "$python" -Ic 'import sys; sys.exit(sys.version_info < (3, 9))' 2>/dev/null || return 0
    done
    return 1
}

byte_compile() {
    @library@/byte-compile || say "not byte-compiled, so the programs will start slowly"
}

remove_byte_code() {
    find @library@ -name __pycache__ -prune -exec rm -r {} +
    # An earlier version's folders, which the package manager left for their byte code.
    find @library@ -type d -empty -delete
}

# Such as a missing pyverbs. The site should not learn of them only at the next boot.
warn_of_problems() {
    if result=$(IBACM_SERVES_NO_PORT=1 /usr/sbin/ibacm --dry-run); then
        printf '%s' "$result" | /usr/bin/python3 -Ic 'import json, sys
for problem in json.load(sys.stdin)["problems"]: print("@name@:", problem, file=sys.stderr)' || true
    else
        say "with the files now in /etc/rdma, the daemon would not start, for the reason above"
    fi
}

# `acme restart` leaves the old daemon alone unless the new one can take over its clients.
restart_keeping_clients() {
    /usr/bin/acme restart ||
        say "the old daemon still runs, for the reason above." \
            "If it is the C daemon or 0.1.0, stopping it kills the jobs that are connected." \
            "On a drained node, run: systemctl restart ibacm"
}

warn_of_site_unit() {
    case $(systemctl show -p LoadState -p FileDescriptorStoreMax ibacm.service) in
    *LoadState=masked*) ;;
    *FileDescriptorStoreMax=0*)
        say "this node has its own ibacm.service, under which a crash or systemctl restart" \
            "drops the clients. Move its changes to a drop-in (systemctl edit ibacm)."
        ;;
    esac
}
