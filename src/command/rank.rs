//! `ferrule rank`: one process of a check or a bench, and what it and the command say to each other.
#![allow(unsafe_code)]

use super::bench::{self, Row};
use super::check::{self, Measures};
use super::{Exit, failure};
use crate::base::error::Result;
use crate::base::settings::{Key, Settings, variable};
use crate::engine::{Engine, Service};
use crate::link::address::Address;
use crate::ompi::openib;
use crate::ompi::site::{Files, Site, VARIABLE_PREFIX};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Shutdown, TcpStream};
use std::sync::Arc;
use std::time::Duration;

pub const TICKET: &str = "FERRULE_JOB_TICKET";
const CALLING_TIME: Duration = Duration::from_secs(20);
const LONGEST_LINE: u64 = 1 << 20;

/// How a rank finds the command, and proves that it is one.
#[derive(Serialize, Deserialize)]
pub struct Ticket {
    pub token: [u8; 16],
    /// The kernel and the network namespace.
    pub place: (u64, u64),
    pub addresses: Vec<IpAddr>,
    pub port: u16,
    pub files: Files,
}

#[derive(Serialize, Deserialize)]
pub struct Greeting {
    pub token: [u8; 16],
    pub version: String,
    pub host: String,
    pub rank: u32,
    pub local_rank: u32,
    pub ranks: u32,
}

#[derive(Serialize, Deserialize)]
pub enum Order {
    Welcome,
    Open {
        echoes: bool,
    },
    /// Without a port, over shared memory.
    Check {
        port: Option<String>,
        peer: Vec<u8>,
        seconds: u64,
    },
    Bench {
        peer: Vec<u8>,
        leads: bool,
        size: usize,
    },
}

#[derive(Serialize, Deserialize)]
pub struct Card {
    pub address: Vec<u8>,
    pub ports: Vec<String>,
    /// Why there are none.
    pub absence: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Card(Card),
    Checked(std::result::Result<Measures, String>),
    Benched { row: Row, path: String },
    Failed(String),
}

/// A connection that carries a line of JSON at a time.
pub struct Line(BufReader<TcpStream>);

impl Line {
    pub fn new(stream: TcpStream) -> Self {
        let _ = stream.set_nodelay(true);
        Self(BufReader::new(stream))
    }

    pub fn twin(&self) -> Result<Self> {
        self.0.get_ref().try_clone().map(Self::new).map_err(|error| failure(format!("too many ranks: {error}")))
    }

    /// A failure shows as the end of the line.
    pub fn send(&mut self, message: &impl Serialize) {
        let _ =
            self.0.get_mut().write_all((serde_json::to_string(message).expect("its keys are text") + "\n").as_bytes());
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> Option<T> {
        let mut text = String::new();
        self.0.by_ref().take(LONGEST_LINE).read_line(&mut text).ok()?;
        serde_json::from_str(&text).ok()
    }

    pub fn within<T>(&mut self, patience: Duration, action: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        self.0.get_ref().set_read_timeout(Some(patience)).ok()?;
        action(self).filter(|_| self.0.get_ref().set_read_timeout(None).is_ok())
    }

    pub fn hang_up(&self) {
        let _ = self.0.get_ref().shutdown(Shutdown::Both);
    }
}

/// An engine of this process's own, apart from the one that hosts share.
pub struct Opened {
    pub engine: Arc<Engine>,
    _service: Service,
}

impl Opened {
    /// Only one thread at a time uses an engine here.
    pub fn new(settings: Settings) -> Result<Self> {
        // SAFETY: as the comment says.
        let (engine, _service) = unsafe { Engine::open(settings) }?;
        Ok(Self { engine, _service })
    }
}

/// As a job's ranks would have them. Also gives warnings.
pub fn settings_of(site: &Site) -> Result<(Settings, Vec<String>)> {
    let mut settings = site.own_settings()?.or_variables(variable)?;
    let warnings = openib::fill(&mut settings, site)?;
    Ok((settings, warnings))
}

/// Tries all of the command's addresses at once, as some may lead nowhere from here.
fn call(ticket: &Ticket) -> Result<Line> {
    let own = Address::generate()?;
    let is_here = ticket.place == (own.place.boot, own.place.network_namespace);
    let addresses = if is_here { vec![Ipv4Addr::LOCALHOST.into()] } else { ticket.addresses.clone() };
    let (sender, streams) = std::sync::mpsc::channel();
    for (address, sender) in addresses.iter().map(|&ip| (ip, ticket.port).into()).zip(std::iter::repeat(sender)) {
        std::thread::spawn(move || {
            TcpStream::connect_timeout(&address, CALLING_TIME).map(|stream| sender.send(stream))
        });
    }
    let number =
        |name: &str| variable(&format!("OMPI_COMM_WORLD_{name}")).and_then(|text| text.parse().ok()).unwrap_or(0);
    let greeting = Greeting {
        token: ticket.token,
        version: env!("CARGO_PKG_VERSION").into(),
        host: own.host_name.to_string(),
        rank: number("RANK"),
        local_rank: number("LOCAL_RANK"),
        ranks: number("SIZE"),
    };
    let is_welcome = |line: &mut Line| {
        line.send(&greeting);
        line.within(CALLING_TIME, Line::receive::<Order>).is_some()
    };
    let line = streams.into_iter().map(Line::new).find_map(|mut line| is_welcome(&mut line).then_some(line));
    line.ok_or_else(|| {
        let (host, port) = (own.host_name, ticket.port);
        failure(format!("{host} cannot reach this command at TCP port {port} of {addresses:?}; check the firewall"))
    })
}

fn obey(order: Order, files: &Files, opened: &mut Option<Opened>) -> Result<Reply> {
    match (order, &opened) {
        (Order::Open { echoes }, _) => {
            // mpirun passes on the files that its own arguments name.
            let named = Files::find(|name| variable(&format!("{VARIABLE_PREFIX}{name}"))).ordinary;
            let (mut settings, _) = settings_of(&Site::read(&Files {
                ordinary: [named, files.ordinary.clone()].concat(),
                ..files.clone()
            }))?;
            if echoes {
                settings.set(Key::Threads, "threads", "on")?;
            }
            let engine = &opened.insert(Opened::new(settings)?).engine;
            let link = &engine.enter().link;
            let (ports, absence) = (link.port_names(), link.absence.as_ref().map(ToString::to_string));
            Ok(Reply::Card(Card { address: engine.address.encode(), ports, absence }))
        }
        (Order::Check { port, peer, seconds }, Some(Opened { engine, .. })) => {
            let outcome = check::try_link(engine.settings.clone(), port, &Address::decode(&peer)?, seconds);
            Ok(Reply::Checked(outcome.map_err(|error| error.to_string())))
        }
        (Order::Bench { peer, leads, size }, Some(Opened { engine, .. })) => {
            let peer = engine.add_peer(&Address::decode(&peer)?)?;
            Ok(Reply::Benched { row: bench::measure(engine, peer, leads, size)?, path: engine.enter().path_to(peer)? })
        }
        _ => Err(failure("an order came out of turn")),
    }
}

pub fn serve() -> Result<Exit> {
    let ticket = variable(TICKET).and_then(|text| serde_json::from_str::<Ticket>(&text).ok());
    let ticket = ticket.ok_or_else(|| failure("this is started by `ferrule check` and `ferrule bench`"))?;
    let (mut line, mut opened) = (call(&ticket)?, None);
    while let Some(order) = line.receive() {
        let echoes = matches!(order, Order::Open { echoes: true });
        let reply = obey(order, &ticket.files, &mut opened).and_then(|reply| {
            opened.iter().filter(|_| echoes).try_for_each(|opened| check::start_echoing(&opened.engine))?;
            Ok(reply)
        });
        line.send(&reply.unwrap_or_else(|error| Reply::Failed(error.to_string())));
    }
    // Its peer may be leaving too, and nothing is left that could be lost.
    opened.iter().for_each(|opened| _ = opened.engine.close());
    Ok(0)
}
