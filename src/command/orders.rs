//! What the command and the ranks of a check or a bench say to each other.

use super::failure;
use crate::base::error::Result;
use crate::ompi::site::Files;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{IpAddr, Shutdown, TcpStream};
use std::path::PathBuf;
use std::time::Duration;

pub const TICKET: &str = "FERRULE_JOB_TICKET";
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
    Try {
        name: Assumption,
        ports: Vec<String>,
        peer: Vec<u8>,
        seconds: u64,
    },
    Doctor {
        mpirun: Option<PathBuf>,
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

/// One link of a check.
#[derive(Serialize, Deserialize)]
pub struct Measures {
    pub route: String,
    pub operations: usize,
    /// One way, of 8 bytes.
    pub latency_us: f64,
    /// Of writes.
    pub megabytes_per_second: f64,
}

/// What ferrule relies on, and only real hardware can confirm. docs/command.md explains each.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Assumption {
    RingOrder,
    PutVisibility,
    PathMtu,
    LosslessClass,
    FailoverTime,
    ConnectionRate,
}

impl Assumption {
    pub const ALL: [Self; 6] = [
        Self::RingOrder,
        Self::PutVisibility,
        Self::PathMtu,
        Self::LosslessClass,
        Self::FailoverTime,
        Self::ConnectionRate,
    ];
}

/// How the trial of an assumption ended, worst first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Failed,
    /// Jobs run, but more slowly than they should.
    Warning,
    Untried,
    /// There is a figure, but no limit to judge it by.
    Measured,
    Held,
}

/// One size of a bench.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Row {
    pub bytes: usize,
    pub latency_us: f64,
    pub megabytes_per_second: f64,
    pub messages_per_second: f64,
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Card(Card),
    Checked(std::result::Result<Measures, String>),
    Benched { row: Row, path: String },
    Tried(Verdict, String),
    Examined(serde_json::Value),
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
