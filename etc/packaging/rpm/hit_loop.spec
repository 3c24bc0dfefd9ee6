# The files are ready in the build root, and the same as the deb's.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
%global _binary_payload w6.xzdio

Name: @hit_loop@
Version: @version@
Release: 1
Summary: @summary@
License: Unspecified
Group: System Environment/Daemons
Packager: @maintainer@
AutoReqProv: no
# Of any version: the daemon ignores a loop that is not its own, so neither blocks an upgrade.
Requires: @name@
Requires: glibc >= 2.28

%description
@description@

%install
cp -a @tree@/. %{buildroot}

%files
%dir @library@
%dir @library@/ibacm
%dir @library@/ibacm/serve
@library@/ibacm/serve/_hit_loop.abi3.so
%doc /usr/share/doc/@hit_loop@/
