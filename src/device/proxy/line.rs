//! A client's line to the daemon: the socket, the two rings, and noticing that the daemon has gone.

use super::arena::Arena;
use super::control::{self, Hello, News, Reply, Request, VERSION, Welcome};
use super::records::{COMPLETION, DATAGRAM, NEWS, read_completion};
use super::ring::{Consumer, LONGEST_RECORD, Producer, publish};
use crate::base::error::{Error, Result, Status};
use crate::base::wire::Reader;
use crate::device::{Completion, Event};
use rustix::event::epoll;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SocketAddrUnix, sockopt};
use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{Ordering::SeqCst, fence};
use std::time::{Duration, Instant};

/// A daemon that has taken nothing for this long is stopped, which is as bad as dead.
const PATIENCE: Duration = Duration::from_secs(30);

/// A daemon stops listening to a client a moment before it says why.
const LAST_WORD: Duration = Duration::from_secs(2);

pub struct Line {
    pub requests: Producer,
    pub answers: Consumer,
    room: Box<[u8; LONGEST_RECORD]>,
    /// What has been taken off the ring and not yet asked for, by completion queue.
    pub completions: Vec<VecDeque<Completion>>,
    pub events: VecDeque<Event>,
    pub welcome: Welcome,
    pub socket: OwnedFd,
    bell: OwnedFd,
    /// Watches the bell for as long as the daemon lives.
    pub alarm: Arc<OwnedFd>,
    /// How far the daemon had taken requests while more waited, and since when.
    stalled: Option<(u64, Instant)>,
    death: Option<Error>,
    path: String,
    pub arena: Arena,
}

pub fn connect(path: &str) -> Result<OwnedFd> {
    let socket = super::new_socket().and_then(|socket| {
        sockopt::set_socket_timeout(&socket, sockopt::Timeout::Recv, Some(PATIENCE))?;
        sockopt::set_socket_timeout(&socket, sockopt::Timeout::Send, Some(PATIENCE))?;
        net::connect(&socket, &SocketAddrUnix::new(path)?).map(|()| socket)
    });
    socket.map_err(|errno| match errno {
        Errno::NOENT | Errno::CONNREFUSED => Status::System.because("it is not running; start `ferrule proxy`"),
        Errno::ACCESS => Status::Access.because("it does not admit this user; start it with --group"),
        _ => Error::system("connect to it", errno),
    })
}

impl Line {
    pub fn open(path: &str, settings: Vec<(String, String)>) -> Result<Self> {
        // A proxy that was asked for and is not there is a fault, unlike a missing adapter.
        let located = |error: Error| Status::System.because(format!("the proxy at {path} cannot be used: {error}"));
        connect(path).and_then(|socket| Self::greet(socket, path, settings)).map_err(located)
    }

    fn greet(socket: OwnedFd, path: &str, settings: Vec<(String, String)>) -> Result<Self> {
        // A daemon that is full has hung up already, and has said why.
        let _ = control::send(&socket, &Hello { version: VERSION, settings }, &[]);
        let (welcome, files) = match control::receive(&socket).or_else(|error| last_word(&socket).ok_or(error))? {
            (Reply::Welcome(welcome), files) => (welcome, <[OwnedFd; 2]>::try_from(files)),
            (Reply::Refused(why), _) => return Err(Status::System.because(why)),
            _ => return Err(Status::Protocol.into()),
        };
        let [file, bell] = files.map_err(|_| Error::system("receive its files", Errno::MFILE))?;
        let arena = Arena::attach(&file)?;
        let alarm = epoll::create(epoll::CreateFlags::CLOEXEC).and_then(|alarm| {
            epoll::add(&alarm, &bell, epoll::EventData::new_u64(0), epoll::EventFlags::IN).map(|()| Arc::new(alarm))
        });
        let ((requests, answers), alarm) =
            (arena.rings(false), alarm.map_err(|errno| Error::system("watch it", errno))?);
        let (room, path, (completions, events, stalled, death)) =
            (Box::new([0; LONGEST_RECORD]), path.into(), Default::default());
        Ok(Self {
            requests,
            answers,
            room,
            completions,
            events,
            welcome,
            socket,
            bell,
            alarm,
            stalled,
            death,
            path,
            arena,
        })
    }

    /// Every adapter fails with it.
    #[cold]
    fn die(&mut self, cause: &Error) -> Error {
        if self.death.is_none() {
            let cause = match last_word(&self.socket) {
                Some((Reply::Refused(why), _)) => why,
                _ => cause.to_string(),
            };
            let death =
                self.death.insert(Status::System.because(format!("the proxy at {} has failed: {cause}", self.path)));
            let adapters = 0..self.welcome.adapters.len();
            self.events.extend(adapters.map(|adapter| Event::AdapterFailed { adapter, cause: death.clone() }));
            // A daemon that comes back to life must let go, and a bell that has hung up would ring for ever.
            let _ = net::shutdown(&self.socket, net::Shutdown::Both);
            let _ = epoll::delete(&self.alarm, &self.bell);
        }
        self.death.clone().expect("it is set")
    }

    fn check_alive(&self) -> Result<()> {
        self.death.clone().map_or(Ok(()), Err)
    }

    /// What is in the ring is done first.
    pub fn ask(&mut self, request: &Request) -> Result<Reply> {
        self.check_alive()?;
        match control::send(&self.socket, request, &[]).and_then(|()| control::receive(&self.socket)) {
            Ok((Reply::Failed(code, cause), _)) => {
                Err(Status::from_code(code).unwrap_or(Status::System).because(cause))
            }
            Ok((Reply::Refused(why), _)) => Err(self.die(&Status::Protocol.because(why))),
            Ok((reply, _)) => Ok(reply),
            Err(error) => Err(self.die(&error)),
        }
    }

    /// Makes a system call only if the daemon is asleep or far behind.
    #[inline]
    pub fn submit(&mut self, record: &[u8]) -> Result<()> {
        while self.death.is_some() || !self.requests.push(record) {
            self.ask(&Request::Drain)?;
        }
        // Pairs with the fence in `Session::try_to_sleep`.
        fence(SeqCst);
        if self.arena.asleep().load_word() != 0 {
            publish(self.arena.asleep(), 0);
            control::send(&self.socket, &Request::Wake, &[]).map_err(|error| self.die(&error))?;
        }
        Ok(())
    }

    #[inline]
    pub fn take_answers(&mut self) {
        while let Some(record) = self.answers.take(&mut self.room) {
            let mut reader = Reader(record);
            match reader.read::<u8>() {
                Some(COMPLETION) => {
                    let Some((cq, completion)) = read_completion(&mut reader) else { continue };
                    self.completions.get_mut(cq as usize).into_iter().for_each(|queue| queue.push_back(completion));
                }
                Some(DATAGRAM) => {
                    self.events.extend(reader.read::<u8>().map(|port| Event::Datagram { port, bytes: reader.0.into() }))
                }
                Some(NEWS) => {
                    let Ok(news) = serde_json::from_slice(reader.0) else { continue };
                    if let News::Readdressed(port, lid) = news {
                        self.welcome.ports.get_mut(usize::from(port)).into_iter().for_each(|port| port.lid = lid);
                    }
                    self.events.push_back(news.into());
                }
                _ => {}
            }
        }
    }

    /// Silences the bell, and sees whether the daemon lives and works.
    pub fn attend(&mut self) {
        while self.death.is_none() {
            match net::recv(&self.bell, &mut [0u8; 256], RecvFlags::DONTWAIT) {
                Err(Errno::AGAIN | Errno::INTR) => break,
                Ok((1.., _)) => {}
                _ => _ = self.die(&Status::PeerLost.because("it has ended")),
            }
        }
        let taken = self.requests.taken();
        self.stalled = self
            .stalled
            .filter(|&(then, _)| then == taken)
            .or((taken < self.requests.next).then(|| (taken, Instant::now())));
        if self.stalled.is_some_and(|(_, since)| since.elapsed() > PATIENCE) {
            self.die(&Status::TimedOut.because("it does not answer"));
        }
        self.take_answers();
    }
}

/// What the daemon said before it hung up, if anything. The first read may only report the hang-up.
fn last_word(socket: &OwnedFd) -> Option<(Reply, Vec<OwnedFd>)> {
    sockopt::set_socket_timeout(socket, sockopt::Timeout::Recv, Some(LAST_WORD)).ok()?;
    control::receive(socket).or_else(|_| control::receive(socket)).ok()
}
