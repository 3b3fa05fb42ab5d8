//! Memory that the engines of one host share, for windows and collectives.

use super::Engine;
use crate::base::error::{Result, Status};
use crate::link::shm::shared::{self, SharedMemory, Ticket};
use crate::transport::Endpoint;

impl Engine {
    /// Creates zeroed, sparse memory. Peers can attach it by its ticket, until that is closed.
    pub fn create_shared(&self, len: usize) -> Result<SharedMemory> {
        self.platform.shelf.create(len)
    }

    /// Maps memory that a peer has created. The peer's service thread answers, whatever its host is doing.
    pub fn attach_shared(&self, owner: Endpoint, ticket: &Ticket) -> Result<SharedMemory> {
        let mut state = self.enter();
        let (address, dialler) = (state.address_of(owner)?.clone(), state.link.shm().dialler().clone());
        drop(state);
        let attached = match owner.is_remote() {
            true => Err(Status::Unreachable.because("it is not reached through shared memory")),
            false => shared::attach(&dialler, &address, ticket),
        };
        attached.map_err(|error| error.within(format_args!("cannot share memory with {address}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::settings::Settings;
    use crate::engine::Service;
    use std::sync::Arc;
    use std::sync::atomic::Ordering::Relaxed;

    fn open(settings: &str) -> (Arc<Engine>, Service) {
        // SAFETY: one thread makes all calls.
        unsafe { Engine::open(Settings::parse(settings).unwrap()) }.unwrap()
    }

    fn last_word(memory: &SharedMemory, add: u32) -> u32 {
        memory.span().skip(memory.span().len() - 4).as_atomic_u32().unwrap().fetch_add(add, Relaxed)
    }

    #[test]
    fn a_ticket_works_until_it_is_closed_or_its_owner_ends() {
        let [(owner, service), (peer, _service)] = ["rdma=off"; 2].map(open);
        let (to_owner, to_self) = (peer.add_peer(&owner.address).unwrap(), owner.add_peer(&owner.address).unwrap());
        let mut memory = owner.create_shared(100_004).unwrap();
        let ticket = memory.ticket();
        memory.populate(5000..100_004).unwrap();
        assert_eq!(memory.populate(0..1 << 20).unwrap_err().status(), Status::Invalid);
        let views = [peer.attach_shared(to_owner, &ticket).unwrap(), owner.attach_shared(to_self, &ticket).unwrap()];
        assert_eq!([&memory, &views[0], &views[1]].map(|each| last_word(each, 7)), [0, 7, 14]);

        let refusal = |ticket: &Ticket| peer.attach_shared(to_owner, ticket).err().unwrap().status();
        memory.close_ticket();
        assert_eq!([refusal(&ticket), refusal(&Ticket::default())], [Status::Invalid; 2]);
        assert_eq!(refusal(&owner.create_shared(8).map(|dropped| dropped.ticket()).unwrap()), Status::Invalid);
        let empty = owner.create_shared(0).unwrap();
        assert_eq!(peer.attach_shared(to_owner, &empty.ticket()).unwrap().span().len(), 0);
        drop((memory, service));
        assert_eq!((refusal(&empty.ticket()), last_word(&views[0], 0)), (Status::PeerLost, 21));
        assert_eq!(owner.create_shared(usize::MAX).err().unwrap().status(), Status::NoMemory);
    }

    #[test]
    fn a_peer_on_another_link_shares_nothing() {
        let [(owner, _first), (peer, _second)] = ["links=tcp"; 2].map(open);
        owner.listen().unwrap();
        let (to_owner, memory) = (peer.add_peer(&owner.address).unwrap(), owner.create_shared(8).unwrap());
        assert_eq!(peer.attach_shared(to_owner, &memory.ticket()).err().unwrap().status(), Status::Unreachable);
    }
}
