//! The coll component, which translates Open MPI's calls for the protocols in `collective`. From the bottom up:
//!
//! | Part | Job |
//! |---|---|
//! | `library`, `domain` | Open MPI's functions; the cache and the NUMA node of this rank |
//! | `device`, `data`, `operation` | Buffers and reductions, in the protocols' terms |
//! | `messages`, `segment` | The protocols' network, and their memory and waiting |
//! | `setup` | What happens at a communicator's first collective |
//! | `module`, `entries`, `component` | What Open MPI sees |

mod component;
mod data;
mod device;
mod domain;
mod entries;
mod library;
mod messages;
mod module;
mod operation;
mod segment;
mod setup;
