//! Barrier, broadcast, reductions, allgather and alltoall: through shared memory on a host, and in two levels across hosts.
//!
//! The protocols make no system call and know no MPI. docs/collectives.md describes them. The parts, from the bottom up:
//!
//! | Part | Job |
//! |---|---|
//! | `traits`, `budget` | What the caller provides; how much shared memory is left |
//! | `tree` | Who waits for whom on a host |
//! | `board` | The control words and buffers of one host, and their reuse |
//! | `local`, `reduction` | The operations among the ranks of one host |
//! | `leaders` | The operations among hosts |
//! | `roster` | Finding out which ranks share a host |
//! | `team` | One communicator: the two levels together |

mod board;
mod budget;
mod leaders;
mod local;
mod reduction;
mod roster;
mod team;
#[cfg(test)]
pub mod tests;
mod traits;
mod tree;

pub use budget::{Budget, Share};
pub use roster::{Card, Roster, agree};
pub use team::{Outcome, Team};
pub use traits::{Memory, Network, Operation, Waiting};
pub use tree::{Domain, WIDEST};
