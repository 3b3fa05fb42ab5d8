//! Connection management: choosing routes, starting and ending sessions, and making and closing connections.

pub mod announcer;
pub mod candidates;
pub mod connect;
mod liveness;
pub mod paths;
mod recovery;
mod segments;
