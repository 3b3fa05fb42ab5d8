//! A reliable connection to one peer: its queue pairs, credits, eager ring, transfers and rails.

pub mod connection;
pub mod control;
pub mod control_state;
pub mod credits;
pub mod eager_ring;
pub mod keep_alive;
pub mod queue_pair;
pub mod rail;
pub mod rails;
pub mod receive;
pub mod replay;
pub mod send;
pub mod stages;
pub mod transfer_queue;
pub mod transfers;
pub mod watchdog;
