//! Asking another process's engine what it is waiting for. The question goes to its door, in place of a greeting.

use super::passing::process_if_same_user;
use super::socket::Dialler;
use crate::base::error::{Error, Result, Status};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};
use std::io::ErrorKind;
use std::os::fd::AsFd;

const QUESTION: &[u8] = b"inspect 1";
const PATIENCE: Timespec = Timespec { tv_sec: 10, tv_nsec: 0 };
const LONGEST_ANSWER: usize = 1 << 20;

/// Reads the caller's message, as a socket that is closed with one unread would reset its peer.
pub fn is_asked_on(socket: impl AsFd) -> bool {
    let mut bytes = [0; QUESTION.len() + 1];
    net::recv(socket, &mut bytes, RecvFlags::empty()).is_ok_and(|(len, _)| bytes[..len] == *QUESTION)
}

/// The ids of a process's engines, from the names of its sockets.
fn engines_of(pid: u32) -> std::io::Result<Vec<u64>> {
    let files = std::fs::read_dir(format!("/proc/{pid}/fd"))?.flatten();
    // The process may close a file meanwhile.
    let was_closed = |link: &std::io::Result<_>| link.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound);
    let links = files.map(|file| file.path().read_link()).filter(|link| !was_closed(link));
    let files = links.collect::<std::io::Result<Vec<_>>>()?;
    let table = std::fs::read(format!("/proc/{pid}/net/unix"))?;
    let id_on = |line: &str| {
        let (fields, id) = line.split_once(" @ferrule-")?;
        let name = format!("socket:[{}]", fields.split_whitespace().next_back()?);
        u64::from_str_radix(id, 16).ok().filter(|_| files.iter().any(|file| file.as_os_str() == &*name))
    };
    Ok(String::from_utf8_lossy(&table).lines().filter_map(id_on).collect())
}

/// Gives the answer of the process's service thread. The errors complete a sentence about the process.
pub fn ask(pid: u32) -> Result<Vec<u8>> {
    let refusal = |cause: &str| Status::Unreachable.because(cause);
    let foreign = || refusal("it belongs to another user, and only that user may ask");
    let engines = engines_of(pid).map_err(|error| match error.kind() {
        ErrorKind::NotFound => refusal("there is no such process on this host"),
        ErrorKind::PermissionDenied => foreign(),
        _ => Status::System.because(error),
    })?;
    let id = engines.first().ok_or_else(|| refusal("it does not use ferrule; give the PID of a rank, not mpirun's"))?;
    let socket = Dialler::new()?.connect(*id).map_err(|errno| match errno {
        Errno::CONNREFUSED => {
            refusal("it has ended, or is in another network namespace; ask from inside its container")
        }
        _ => Error::system("connect to it", errno),
    })?;
    process_if_same_user(&socket).ok_or_else(foreign)?;
    net::send(&socket, QUESTION, SendFlags::NOSIGNAL).map_err(|errno| Error::system("ask it", errno))?;
    if poll(&mut [PollFd::new(&socket, PollFlags::IN)], Some(&PATIENCE)) == Ok(0) {
        return Err(refusal("it does not answer, as when a debugger or a signal has stopped it"));
    }
    let mut answer = vec![0; LONGEST_ANSWER];
    let len = net::recv(&socket, &mut answer[..], RecvFlags::empty()).map_or(0, |(len, _)| len);
    answer.truncate(len);
    Ok(answer)
}
