//! What goes over the socket: one JSON value a packet.

use crate::base::error::{Error, Result, Status};
use crate::device::port::Port;
use crate::device::{Adapter, Event, NewQp, Partner, QpSpec, Registration};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

/// Covers these messages, the arena and the records.
pub const VERSION: u32 = 3;
const LONGEST_MESSAGE: usize = 32 << 10;
const FILES_SPACE: usize = rustix::cmsg_space!(ScmRights(2));

/// Every version's first message has `version`, and every version can answer `Refused`.
#[derive(Serialize, Deserialize)]
pub struct Hello {
    pub version: u32,
    /// Names and values.
    #[serde(default)]
    pub settings: Vec<(String, String)>,
}

/// It comes with the arena's file, and a socket on which the client is woken.
#[derive(Clone, Serialize, Deserialize)]
pub struct Welcome {
    pub release: String,
    pub quota: usize,
    /// With this one.
    pub clients: usize,
    pub adapters: Vec<Adapter>,
    pub ports: Vec<Port>,
}

/// Regions and queues go by numbers that mean something only for this client.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// It has no reply.
    Wake,
    Populate {
        offset: usize,
        len: usize,
    },
    Register {
        adapter: usize,
        offset: usize,
        len: usize,
        access: u8,
    },
    Deregister(u32),
    CreateCq {
        adapter: usize,
        depth: usize,
    },
    CreateQp(QpSpec),
    Join(u32, Partner),
    Halt(u32),
    DestroyQp(u32),
    /// Moves completions to the ring. The reply is whether all have found room.
    Drain,
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Welcome(Welcome),
    Done,
    Number(u32),
    Whether(bool),
    Registered(Registration),
    Created(NewQp),
    /// With a status.
    Failed(i32, String),
    /// The daemon's last word to this client.
    Refused(String),
}

/// An event other than a datagram, for the ring.
#[derive(Clone, Serialize, Deserialize)]
pub enum News {
    PortChanged(u8, bool),
    /// A port and its new LID.
    Readdressed(u8, u16),
    Joined(usize, u32),
    QpFailed(usize, u32, String),
    AdapterFailed(usize, String),
}

impl From<News> for Event {
    fn from(news: News) -> Self {
        match news {
            News::PortChanged(port, is_up) => Self::PortChanged { port, is_up },
            News::Readdressed(port, _) => Self::Readdressed { port },
            News::Joined(adapter, number) => Self::Connected { adapter, number },
            News::QpFailed(adapter, number, cause) => {
                Self::QpFailed { adapter, number, cause: Status::PeerLost.because(cause) }
            }
            News::AdapterFailed(adapter, cause) => {
                Self::AdapterFailed { adapter, cause: Status::System.because(cause) }
            }
        }
    }
}

fn broken(errno: Errno) -> Error {
    match errno {
        Errno::AGAIN => Status::TimedOut.because("it does not answer"),
        Errno::PIPE | Errno::CONNRESET => Status::PeerLost.because("it has ended"),
        _ => Error::system("talk to it", errno),
    }
}

pub fn send(socket: &OwnedFd, message: &impl Serialize, files: &[BorrowedFd<'_>]) -> Result<()> {
    let (bytes, mut space) =
        (serde_json::to_vec(message).expect("its keys are text"), [MaybeUninit::uninit(); FILES_SPACE]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !files.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(files));
    }
    retry_on_intr(|| net::sendmsg(socket, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL))
        .map(drop)
        .map_err(broken)
}

pub fn receive<T: DeserializeOwned>(socket: &OwnedFd) -> Result<(T, Vec<OwnedFd>)> {
    let (mut bytes, mut space) = (vec![0; LONGEST_MESSAGE], [MaybeUninit::uninit(); FILES_SPACE]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let read = || net::recvmsg(socket, &mut [IoSliceMut::new(&mut bytes)], &mut control, RecvFlags::CMSG_CLOEXEC);
    let len =
        retry_on_intr(read).and_then(|message| if message.bytes == 0 { Err(Errno::PIPE) } else { Ok(message.bytes) });
    let rights = |item| if let RecvAncillaryMessage::ScmRights(files) = item { Some(files) } else { None };
    let files = control.drain().filter_map(rights).flatten().collect();
    let message = serde_json::from_slice(&bytes[..len.map_err(broken)?]);
    Ok((message.map_err(|_| Status::Protocol.because("it sent a malformed message"))?, files))
}
