//! A job of ranks that take orders from this process, for check and bench.
//!
//! The ranks are `ferrule rank`, started by mpirun and using no MPI. They call back over TCP, as mpirun's daemons do.

use super::arguments::Launch;
use super::failure;
use super::hydra::Launcher;
use super::mpirun::{TWO_RANKS_HERE, with_exports};
use super::orders::{Card, Greeting, Line, Order, Reply, TICKET, Ticket};
use super::process::pass_signals_to;
use crate::base::error::{Error, Result};
use crate::device::verbs::host::ip_addresses;
use crate::link::address::{Address, random};
use std::net::{Ipv4Addr, Ipv6Addr, TcpListener};
use std::os::fd::AsFd;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant};

const LOOK: Duration = Duration::from_millis(20);
const GREETING_TIME: Duration = Duration::from_secs(60);
const OPENING_TIME: Duration = Duration::from_secs(120);
const ENDING_TIME: Duration = Duration::from_secs(20);

pub struct Rank {
    pub host: String,
    number: u32,
    line: Line,
}

pub struct Job {
    mpirun: Child,
    /// At most two of each host, in the order of their ranks.
    pub ranks: Vec<Rank>,
    replies: Receiver<(usize, Option<Reply>)>,
}

impl Job {
    pub fn start(Launch { common, words }: &Launch) -> Result<Self> {
        let given = |two_here: &[&str]| {
            if words.is_empty() { two_here.iter().map(Into::into).collect() } else { words.clone() }
        };
        let (path, words, files) = match Launcher::find(common.mpirun.as_deref())? {
            Launcher::OpenMpi(mpirun) => {
                (mpirun.path.clone(), with_exports(TICKET.into(), given(&TWO_RANKS_HERE)), mpirun.files())
            }
            // Hydra passes on its whole environment.
            Launcher::Hydra(hydra) => (hydra.path, given(&["-n", "2"]), Default::default()),
        };
        let cannot_listen = |error| failure(format!("cannot listen for the ranks: {error}"));
        let door =
            TcpListener::bind((Ipv6Addr::UNSPECIFIED, 0)).or_else(|_| TcpListener::bind((Ipv4Addr::UNSPECIFIED, 0)));
        let door = door.and_then(|door| door.set_nonblocking(true).map(|()| door)).map_err(cannot_listen)?;
        let addresses = ip_addresses().into_iter().filter(|own| !own.address.is_unicast_link_local());
        let place = Address::generate()?.place;
        let ticket = Ticket {
            token: random()?,
            place: (place.boot, place.network_namespace),
            addresses: addresses.map(|own| own.address.to_canonical()).filter(|ip| !ip.is_loopback()).collect(),
            port: door.local_addr().map_err(cannot_listen)?.port(),
            files,
        };
        let mut command = Command::new(path);
        command.args(words);
        command.arg(std::env::current_exe().map_err(failure)?).arg("rank");
        command.env(TICKET, serde_json::to_string(&ticket).map_err(failure)?).stdin(Stdio::null());
        // Standard output is for the report alone.
        command.stdout(std::io::stderr().as_fd().try_clone_to_owned().map_or_else(|_| Stdio::null(), Stdio::from));
        let mpirun = command.spawn().map_err(|error| failure(format!("cannot run mpirun: {error}")))?;
        pass_signals_to(mpirun.id());
        let (sender, replies) = channel();
        let mut job = Self { mpirun, ranks: Vec::new(), replies };
        job.gather(&door, &ticket.token)?;
        job.listen(&sender)?;
        Ok(job)
    }

    fn gather(&mut self, door: &TcpListener, token: &[u8; 16]) -> Result<()> {
        let ((mut seen, mut expected), (greeter, greetings)) = ((0, 1), channel());
        while seen < expected {
            // A rank calls on every address and greets on one, so no line may hold up the others.
            for (stream, _) in std::iter::from_fn(|| door.accept().ok()) {
                let (mut line, greeter) = (Line::new(stream), greeter.clone());
                let listen = move || {
                    _ = greeter.send(line.within(GREETING_TIME, Line::receive::<Greeting>).map(|from| (from, line)))
                };
                crate::base::thread::spawn("door", listen).map_err(failure)?;
            }
            let Ok(greeting) = greetings.recv_timeout(LOOK) else {
                match self.mpirun.try_wait().map_err(failure)? {
                    Some(status) => {
                        return Err(failure(format!("mpirun ended ({status}) before every rank had started")));
                    }
                    None => continue,
                }
            };
            let Some((Greeting { host, rank, local_rank, ranks, version, .. }, mut line)) =
                greeting.filter(|(from, _)| from.token == *token)
            else {
                continue;
            };
            if version != env!("CARGO_PKG_VERSION") {
                return Err(failure(format!(
                    "{host} has ferrule {version}, and this is {}",
                    env!("CARGO_PKG_VERSION")
                )));
            }
            line.send(&Order::Welcome);
            (seen, expected) = (seen + 1, ranks);
            self.ranks.extend((local_rank < 2).then_some(Rank { host, number: rank, line }));
        }
        self.ranks.sort_by_key(|rank| rank.number);
        Ok(())
    }

    fn listen(&self, sender: &Sender<(usize, Option<Reply>)>) -> Result<()> {
        for (at, rank) in self.ranks.iter().enumerate() {
            let (mut line, sender) = (rank.line.twin()?, sender.clone());
            let pass_on = move || {
                while let Some(reply) = line.receive() {
                    let _ = sender.send((at, Some(reply)));
                }
                let _ = sender.send((at, None));
            };
            crate::base::thread::spawn("listener", pass_on).map_err(failure)?;
        }
        Ok(())
    }

    /// For each host, its ranks.
    pub fn hosts(&self) -> Vec<Vec<usize>> {
        let of_host = |host: &str| (0..self.ranks.len()).filter(|&at| self.ranks[at].host == host).collect::<Vec<_>>();
        let all = self.ranks.iter().map(|rank| of_host(&rank.host)).enumerate();
        all.filter(|(at, ranks)| ranks[0] == *at).map(|(_, ranks)| ranks).collect()
    }

    /// A rank that has gone is noticed by `next_reply`.
    pub fn order(&mut self, rank: usize, order: &Order) {
        self.ranks[rank].line.send(order);
    }

    pub fn next_reply(&self, patience: Duration) -> Result<(usize, Reply)> {
        match self.replies.recv_timeout(patience) {
            Ok((rank, Some(Reply::Failed(cause)))) => Err(failure(format!("on {}: {cause}", self.ranks[rank].host))),
            Ok((rank, Some(reply))) => Ok((rank, reply)),
            Ok((rank, None)) => Err(failure(format!("the rank on {} has ended", self.ranks[rank].host))),
            Err(RecvTimeoutError::Timeout | RecvTimeoutError::Disconnected) => {
                Err(failure(format!("no rank has answered for {} s", patience.as_secs())))
            }
        }
    }

    /// Has these ranks open their engines, and gives their cards in the same order.
    pub fn open(&mut self, ranks: &[usize], echoes: bool) -> Result<Vec<Card>> {
        ranks.iter().for_each(|&rank| self.order(rank, &Order::Open { echoes }));
        let mut cards = Vec::new();
        for _ in ranks {
            let (rank, Reply::Card(card)) = self.next_reply(OPENING_TIME)? else { return Err(out_of_turn()) };
            cards.push((ranks.iter().position(|&asked| asked == rank), card));
        }
        cards.sort_by_key(|&(at, _)| at);
        Ok(cards.into_iter().map(|(_, card)| card).collect())
    }
}

pub fn out_of_turn() -> Error {
    failure("a rank answered out of turn")
}

/// A rank ends when its line does.
impl Drop for Job {
    fn drop(&mut self) {
        self.ranks.iter().for_each(|rank| rank.line.hang_up());
        let deadline = Instant::now() + ENDING_TIME;
        while matches!(self.mpirun.try_wait(), Ok(None)) {
            if Instant::now() > deadline {
                let mpirun = rustix::process::Pid::from_child(&self.mpirun);
                let _ = rustix::process::kill_process(mpirun, rustix::process::Signal::TERM);
                break;
            }
            std::thread::sleep(LOOK);
        }
    }
}
