//! The entries of libfabric's tables. Each converts its arguments, calls the state, and returns a code.
//!
//! libfabric's headers call them with an object that this provider has made, and with the arguments that its manual pages
//! ask of the application. That is the promise on which every `unsafe` block here rests.

mod counter;
mod domain;
mod endpoint;
mod events;
mod messages;
mod object;
mod provider;
mod queue;
mod region;
mod transfers;
mod vector;
