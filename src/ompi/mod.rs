//! The Open MPI plugin. It includes no Open MPI header and imports no Open MPI symbol, so one file serves 4.1 and 5.0.
//!
//! docs/open-mpi.md has the contract that this code keeps.
#![allow(unsafe_code)]

mod btl;
mod bypass;
mod coll;
mod component;
mod convertor;
mod hooks;
mod host;
mod layout;
mod modex;
mod mtl;
mod object;
pub mod openib;
mod osc;
mod parameters;
mod serving;
pub mod site;
mod symbols;
mod tcp;
mod waiting;

pub use mtl::read_tag;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Series {
    V4,
    V5,
}

/// Open MPI's kinds of component that ferrule provides.
#[derive(Clone, Copy)]
pub enum Family {
    Btl,
    Mtl,
}
