//! The formats that peers exchange, and nothing else.

pub mod datagram;
pub mod header;
pub mod listing;
