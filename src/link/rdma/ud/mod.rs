//! Reliable channels over unreliable datagrams, for peers that have no connection.

pub mod channel;
pub mod endpoint;
