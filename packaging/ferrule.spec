# `make rpm` builds this in place. docs/installing.md says how to build it from an archive.
%bcond_with prebuilt
# The files are stripped as they are laid out.
%global debug_package %{nil}

Name:           ferrule
Version:        0.1.0
Release:        1%{?dist}
Summary:        RDMA and shared-memory transport for Open MPI
License:        BSD-3-Clause
Group:          System Environment/Libraries
Source0:        %{name}-%{version}.tar.gz
ExclusiveArch:  x86_64 aarch64

BuildRequires:  binutils
BuildRequires:  cargo >= 1.88
BuildRequires:  gcc
# These are loaded at run time, and only where they are found.
Recommends:     libibverbs
Recommends:     librdmacm
Recommends:     openmpi

%description
A plugin that unmodified Open MPI 4.1 and 5.0 load, a C library, and a
command that runs jobs and diagnoses clusters.

Start a job with "ferrule run", or run "ferrule site on" as root on every host
to make plain mpirun and srun use ferrule. "ferrule site off" undoes that.

%prep
%setup -q

%build
%if %{without prebuilt}
cargo build --locked --release
%endif

%install
DESTDIR=%{buildroot} scripts/package.sh tree
%if "%{_lib}" != "lib"
mkdir -p %{buildroot}%{_libdir}
(cd %{buildroot}%{_prefix} && mv lib/ferrule lib/libferrule.* lib/pkgconfig %{_lib}/)
sed -i '/^libdir=/s|/lib$|/%{_lib}|' %{buildroot}%{_libdir}/pkgconfig/ferrule.pc
%endif

%post -p /sbin/ldconfig

%postun -p /sbin/ldconfig

%files
%{_bindir}/ferrule
%{_includedir}/ferrule.h
%{_libdir}/ferrule/
%{_libdir}/libferrule.a
%{_libdir}/libferrule.so
%{_libdir}/libferrule.so.1
%{_libdir}/pkgconfig/ferrule.pc
%{_prefix}/lib/systemd/system/ferrule-proxy.service
%{_datadir}/bash-completion/completions/ferrule
%{_datadir}/fish/vendor_completions.d/ferrule.fish
%{_datadir}/zsh/site-functions/_ferrule
%{_mandir}/man1/ferrule*.1*
%doc %{_datadir}/doc/ferrule/

%changelog
* Tue Dec 29 2026 The ferrule project <root@localhost> - 0.1.0-1
- First package
