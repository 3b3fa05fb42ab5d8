//! Which component carries the job's messages. The collectives follow it, and stay out of a job that has none.

use super::Family;
use super::host::Host;
use super::modex::Topic;
use crate::base::error::Result;
use crate::base::settings::Key;
use crate::engine::Engine;
use crate::ffi::shared::Member;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering::Relaxed};

static MEMBER: AtomicPtr<Member> = AtomicPtr::new(null_mut());
/// Whether Open MPI has loaded the coll component.
static HAS_COLL: AtomicBool = AtomicBool::new(false);
/// The BTL's and the MTL's offers that wait for that, as 4.1 starts the BTL first.
static UNPUBLISHED: [AtomicBool; 2] = [const { AtomicBool::new(false) }; 2];

/// # Safety
/// The member must stay where it is until `end`.
pub unsafe fn begin(member: &Member) {
    MEMBER.store(std::ptr::from_ref(member).cast_mut(), Relaxed);
}

pub fn end(member: &Member) {
    let _ = MEMBER.compare_exchange(std::ptr::from_ref(member).cast_mut(), null_mut(), Relaxed, Relaxed);
}

/// # Safety
/// The reference must not outlast the MPI call, during which no other thread may finalize.
#[inline(always)]
pub unsafe fn member<'a>() -> Option<&'a Member> {
    // SAFETY: the caller's promise, and that of `begin`'s caller.
    unsafe { MEMBER.load(Relaxed).as_ref() }
}

#[inline(always)]
pub fn is_another_than(member: &Member) -> bool {
    let serving = MEMBER.load(Relaxed);
    !serving.is_null() && !std::ptr::eq(serving, member)
}

pub fn family(host: &Host) -> Family {
    if host.has_selected_ob1() { Family::Btl } else { Family::Mtl }
}

pub fn note_coll_component(host: &Host) -> Result<()> {
    HAS_COLL.store(true, Relaxed);
    publish_offers(host)
}

/// Tells the other ranks that this one takes part in ferrule's collectives, if this component comes to serve it.
pub fn offer_collectives(host: &Host, engine: &Engine, family: Family) -> Result<()> {
    UNPUBLISHED[family as usize].store(engine.settings.is_on(Key::Collectives), Relaxed);
    if HAS_COLL.load(Relaxed) { publish_offers(host) } else { Ok(()) }
}

fn publish_offers(host: &Host) -> Result<()> {
    let is_due = |family: &Family| UNPUBLISHED[*family as usize].swap(false, Relaxed);
    let mut due = [Family::Btl, Family::Mtl].into_iter().filter(is_due);
    due.try_for_each(|family| host.modex.publish(Topic::Collectives(family), &[1]))
}
