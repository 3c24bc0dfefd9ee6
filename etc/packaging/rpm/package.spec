# The files are ready in the build root, and the same as the deb's.
%global __os_install_post %{nil}
%global _binary_payload w6.xzdio

Name: @name@
Version: @version@
Release: 1
Summary: @summary@
License: Unspecified
Group: System Environment/Daemons
Packager: @maintainer@
BuildArch: noarch
AutoReqProv: no
Requires: /usr/bin/python3
Requires: python(abi) >= 3.9
# On SUSE the base package lacks the sqlite3 module.
Requires: (python311 if python311-base)
Requires: libibverbs
Requires(pre): /usr/bin/python3 coreutils grep sed
Requires(pre): python(abi) >= 3.9
Requires(post): /usr/bin/python3 coreutils grep sed
Requires(preun): findutils
Recommends: @hit_loop@ = %{version}-%{release}
Recommends: python3-pyverbs >= 32
Recommends: logrotate
Recommends: rdma-core
# With no version, these meet a requirement for any version. OFED's meta-packages, and
# rdma-core-devel before 37, require their own build of the C daemon.
Provides: ibacm ibacm(x86-64) ibacm(aarch-64) ibacm(ppc-64) ibacm(s390-64)
Obsoletes: ibacm
@bundled@

%description
@description@

%install
cp -a @tree@/. %{buildroot}

%pre
@functions@
# A Python elsewhere meets the requirements too. Failing here leaves the C package in place.
if [ ! -x /usr/bin/python3 ] || ! has_python; then
    say "not installed: it needs /usr/bin/python3, and Python 3.9 or later in /usr/bin"
    exit 1
fi
if [ "$1" = 1 ]; then
    protect_old_daemon_from_watchdog
    # The C package is removed after this one is installed. Its script then disables the service
    # and stops it, which would kill the jobs that are connected.
    mkdir -p /var/lib/rpm-state/@name@
    for unit in ibacm.service ibacm.socket; do
        if systemctl --quiet is-enabled $unit 2>/dev/null; then
            touch /var/lib/rpm-state/@name@/$unit
        fi
    done
    if systemd_runs_here; then
        set_until_reboot keep-running Unit RefuseManualStop=yes
        systemctl daemon-reload || :
    fi
fi

%post
@functions@
[ "$1" != 1 ] || add_logrotate_rule
remove_installed_files
byte_compile
[ "$1" != 1 ] || warn_of_problems

%posttrans
@functions@
for unit in /var/lib/rpm-state/@name@/*; do
    [ ! -e "$unit" ] || systemctl --quiet --no-reload enable "${unit##*/}" || :
done
rm -rf /var/lib/rpm-state/@name@
if systemd_runs_here; then
    rm -f /run/systemd/system/ibacm.service.d/keep-running.conf
    systemctl daemon-reload || :
    warn_of_site_unit
fi
if ! in_chroot && daemon_runs; then
    restart_keeping_clients
fi

%preun
@functions@
if [ "$1" = 0 ]; then
    systemctl --quiet --no-reload disable ibacm.service ibacm.socket 2>/dev/null || :
    if systemd_runs_here; then
        systemctl stop ibacm.service ibacm.socket || :
    fi
    remove_byte_code
    remove_logrotate_rule
fi

%postun
@functions@
if systemd_runs_here; then
    systemctl daemon-reload || :
fi

%transfiletriggerin -- /usr/bin/python3
@library@/byte-compile || :

%files
# The C package owns this file. Were it nobody's, rpm would take it away with that package.
%ghost %config(noreplace) %attr(644, root, root) /etc/rdma/ibacm_opts.cfg
# The same for this one, which version 0.2.0 owned.
%ghost %config(noreplace) %attr(644, root, root) /etc/logrotate.d/ibacm
@files@
