//! `ferrule proxy`: the daemon's socket, and who may reach it.

use super::arguments::Proxy;
use super::process::{group_named, remove_at_the_end};
use super::{Exit, failure};
use crate::base::error::{Result, tell_user};
use crate::base::settings::{Settings, variable};
use crate::device::Device;
use crate::device::options::Options;
use crate::device::proxy::{Daemon, Policy, new_socket};
use crate::device::verbs::Verbs;
use rustix::fs::Mode;
use rustix::io::Errno;
use rustix::net::{self, SocketAddrUnix};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit, umask};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;

fn listen(path: &Path, group: Option<u32>) -> std::io::Result<OwnedFd> {
    let (address, door) = (SocketAddrUnix::new(path)?, new_socket()?);
    // Only what a killed proxy has left is cleared away.
    let is_socket = path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket());
    if is_socket && net::connect(new_socket()?, &address) == Err(Errno::CONNREFUSED) {
        std::fs::remove_file(path)?;
    }
    umask(Mode::from_raw_mode(0o177));
    net::bind(&door, &address).map_err(|errno| match errno {
        Errno::ADDRINUSE if is_socket => std::io::Error::other("something listens there already"),
        Errno::ADDRINUSE => std::io::Error::other("another kind of file is there"),
        _ => errno.into(),
    })?;
    if group.is_some() {
        let shared = std::os::unix::fs::lchown(path, None, group);
        shared
            .and_then(|()| std::fs::set_permissions(path, PermissionsExt::from_mode(0o660)))
            .inspect_err(|_| _ = std::fs::remove_file(path))?;
    }
    remove_at_the_end(path);
    net::listen(&door, i32::MAX)?;
    Ok(door)
}

pub fn proxy(Proxy { socket, group, quota, max_clients, loopback }: Proxy) -> Result<Exit> {
    let unknown = |name: &str| failure(format!("there is no group {name:?}"));
    let group = group.map(|name| group_named(name.trim()).ok_or_else(|| unknown(&name))).transpose()?;
    // Every client's files and pinned memory count against this one process.
    for resource in [Resource::Nofile, Resource::Memlock] {
        let maximum = getrlimit(resource).maximum;
        let _ = setrlimit(resource, Rlimit { current: maximum, maximum });
    }
    let settings = Settings::default().or_variables(variable)?;
    let options = Options::read(&settings)?;
    let ports = if loopback {
        vec!["loopback:1".into()]
    } else {
        Verbs::open(options)?.ports().iter().map(|port| port.name.clone()).collect()
    };
    let door =
        listen(&socket, group).map_err(|error| failure(format!("cannot listen at {}: {error}", socket.display())))?;
    let policy = Policy { quota, most_clients: max_clients.into(), settings, log: tell_user };
    tell_user(format_args!("the proxy listens at {} for {}", socket.display(), ports.join(", ")));
    match loopback {
        true => Daemon::over_loopback(policy, Default::default())?.serve(&door),
        false => Daemon::over_verbs(policy)?.serve(&door),
    }
    Ok(0)
}
