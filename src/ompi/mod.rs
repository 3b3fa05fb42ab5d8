//! The Open MPI plugin. It includes no Open MPI header and imports no Open MPI symbol, so one file serves 4.1 and 5.0.
//!
//! docs/open-mpi.md has the contract that this code keeps.
#![allow(unsafe_code)]

mod btl;
mod component;
mod convertor;
mod hooks;
mod host;
mod layout;
mod modex;
mod mtl;
pub mod openib;
mod parameters;
pub mod site;
mod waiting;
