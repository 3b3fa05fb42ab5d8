//! Connection management: connecting at first use, falling back on datagrams, and reconnecting after a fault.

pub mod connect;
pub mod recovery;
pub mod ud_peers;
