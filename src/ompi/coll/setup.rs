//! A communicator's first collective: its ranks agree whether ferrule serves it, and those of each host share memory.

use super::data::Reach;
use super::domain::own_domain;
use super::library::Library;
use super::messages::Messages;
use super::segment::Segment;
use crate::base::error::{Error, Result, Status, tell_user};
use crate::base::settings::Key;
use crate::base::storage::Storage;
use crate::base::wire::digest;
use crate::collective::{Budget, Card, Domain, Network, Roster, Share, Team, WIDEST, agree};
use crate::engine::Engine;
use crate::link::address::Address;
use crate::link::shm::shared::{SharedMemory, Ticket};
use crate::ompi::host::Host;
use crate::ompi::layout::ProcName;
use crate::ompi::layout::mtl::{Communicator, Group};
use crate::ompi::modex::Topic;
use crate::ompi::mtl::{may_meet_device_memory, name_of};
use crate::ompi::{Family, serving, waiting};
use parking_lot::Mutex;
use std::collections::{BTreeMap, BTreeSet};
use zerocopy::{FromBytes, IntoBytes};

/// A rank's two budgets. They are apart so that the banks of a few communicators cannot keep out many that need none.
static CONTROL: Budget = Budget::new(2 << 20);
static BANKS: Budget = Budget::new(5 << 20);
/// MPI_COMM_WORLD is served even if its first collective comes after those have been spent.
static WORLD: Budget = Budget::new(usize::MAX);
const MOST_ASKED_UNDER_THE_MTL: usize = 1024;

/// Looking up whether a rank takes part may cost a round trip to its host. Under the MTL every rank runs ferrule, so
/// those of a large communicator vote instead, and one that has the collectives off needs a module to do so.
pub fn is_put_to_the_vote(host: &Host, group: &Group) -> bool {
    matches!(serving::family(host), Family::Mtl) && group.size as usize > MOST_ASKED_UNDER_THE_MTL
}

/// A communicator that ferrule serves.
pub struct Served {
    pub team: Team<Segment, Messages>,
    pub reach: Reach,
    pub rank: usize,
    pub ranks: usize,
    _share: Share,
}

pub fn memory_in_use() -> usize {
    CONTROL.taken() + BANKS.taken() + WORLD.taken()
}

/// Gives `None`, on all ranks alike, if the communicator is left to Open MPI.
///
/// # Safety
/// It must be called in a collective on this intracommunicator, and the result used only in such calls.
#[cold]
pub unsafe fn set_up(
    engine: &Engine,
    communicator: *mut Communicator,
    is_verbose: bool,
) -> Result<Option<Box<Served>>> {
    let library = Library::get()?;
    let host = library.base.host;
    // SAFETY: the caller's promise.
    let (group, network) =
        unsafe { (&*library.base.remote_group(communicator)?, Messages::new(library, communicator)) };
    let (rank, ranks) = (group.own_rank as usize, group.size as usize);
    let decline = |why: &'static str| {
        static TOLD: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
        if is_verbose && rank == 0 && TOLD.lock().insert(why) {
            tell_user(format_args!("the collectives of a communicator of {ranks} ranks are left to Open MPI: {why}"));
        }
        Ok(None)
    };
    // SAFETY: the group is the communicator's.
    if !unsafe { do_all_take_part(host, group) } {
        return decline("not all are of one job and have ferrule's");
    }
    // SAFETY: the caller's promise.
    let index = unsafe { library.base.identity(communicator) }.index;
    let (controls, banks) = if index == 0 { (&WORLD, &WORLD) } else { (&CONTROL, &BANKS) };
    let share =
        controls.take(Team::<Segment, Messages>::cost(ranks)).filter(|_| engine.settings.is_on(Key::Collectives));
    let (true, Some(share)) = (agree(&network, rank, ranks, share.is_some())?, share) else {
        return decline("a rank has too many communicators, or has ferrule's off");
    };
    let roster = Roster::gather(&network, rank, ranks, card(&engine.address, ranks))?;
    if !roster.has_neighbours() {
        return Ok(None);
    }
    let (leader, len) = (roster.members[0] as usize, Team::<Segment, Messages>::segment_len(&roster));
    let memory = match leader == rank {
        true => offer(engine.create_shared(len), &network, &roster.members[1..])?,
        // SAFETY: the leader is one of the group.
        false => attach(host, engine, unsafe { name_of(*group.procs.add(leader)) }, ticket_from(&network, leader)?),
    };
    memory.iter().for_each(|memory| memory.yield_to_peers(roster.members.len() - 1));
    let control = Team::<Segment, Messages>::control_of(&roster);
    let memory = memory.and_then(|memory| memory.populate(control).map(|()| memory));
    memory.as_ref().err().filter(|_| is_verbose).into_iter().for_each(tell_user);
    let (true, Ok(mut memory)) = (agree(&network, rank, ranks, memory.is_ok())?, memory) else {
        return decline("a rank cannot share memory");
    };
    memory.close_ticket();
    let (members, has_threads) = (roster.members.as_slice().into(), engine.settings.is_on(Key::Threads));
    // SAFETY: the caller's promise.
    let segment = unsafe { Segment::new(library, memory, index, members, has_threads) };
    let reach = Reach { library, may_meet_device_memory: may_meet_device_memory(host.series) };
    Ok(Some(Box::new(Served { team: Team::new(roster, segment, network, banks), reach, rank, ranks, _share: share })))
}

/// A rank that lacks the component would not answer a message, so this goes by what each has published at its start.
///
/// # Safety
/// The group must be alive and dense.
unsafe fn do_all_take_part(host: &Host, group: &Group) -> bool {
    static ANSWERS: Mutex<BTreeMap<u32, bool>> = Mutex::new(BTreeMap::new());
    // SAFETY: the caller's promise.
    let mut names = (0..group.size as usize).map(|rank| unsafe { name_of(*group.procs.add(rank)) });
    let (own, family, mut answers) = (host.own_name(), serving::family(host), ANSWERS.lock());
    let mut takes_part = |name: ProcName| {
        *answers.entry(name.rank).or_insert_with(|| host.modex.look_up(Topic::Collectives(family), name).is_some())
    };
    names.clone().all(|name| name.job == own.job)
        && (is_put_to_the_vote(host, group) || names.all(|name| name == own || takes_part(name)))
}

fn card(Address { place, host_name, .. }: &Address, ranks: usize) -> Card {
    // Ranks that agree in these, and yet cannot share memory, fail to attach it. All then fall back.
    let place = [place.boot, place.user.into()];
    Card {
        host: digest(place.into_iter().chain(host_name.bytes().map(u64::from))),
        // Only a tree has a use for it.
        domain: if ranks > WIDEST { own_domain() } else { Domain::default() },
        sleeps: waiting::is_on().into(),
    }
}

/// Sends the ticket to the other members, or one that fails if there is no memory. The outer error is the messages'.
fn offer(memory: Result<SharedMemory>, network: &Messages, members: &[u32]) -> Result<Result<SharedMemory>> {
    let message = Storage::try_new(size_of::<Ticket>())?;
    message.span().append_bytes(memory.as_ref().map(SharedMemory::ticket).unwrap_or_default().as_bytes());
    members.iter().try_for_each(|&member| network.send(member as usize, message.span())).map(|()| memory)
}

fn ticket_from(network: &Messages, leader: usize) -> Result<Ticket> {
    let message = Storage::try_new(size_of::<Ticket>())?;
    network.receive(leader, message.span())?;
    Ticket::read_from_bytes(&message.span().to_vec()).map_err(|_| Error::from(Status::Protocol))
}

fn attach(host: &Host, engine: &Engine, leader: ProcName, ticket: Ticket) -> Result<SharedMemory> {
    let address = host.modex.look_up(Topic::Address(serving::family(host)), leader).ok_or(Status::Unreachable)?;
    let peer = engine.add_peer(&Address::decode(&address)?)?;
    let memory = engine.attach_shared(peer, &ticket);
    engine.delete_peer(peer).and(memory)
}
