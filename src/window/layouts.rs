//! The nested layouts that a target keeps for each origin, so that one is sent only once.
//!
//! The origin decides what is kept, and mirrors the list. It goes by contents, because programs such as Global Arrays
//! make a new datatype for each operation.

use super::outbox::Outbox;
use super::shape::Layout;
use super::wire::{self, EncodedStep, Form, LARGEST_PIECE, LAYOUT, LayoutHead};
use crate::base::clock::Clock;
use crate::base::layout::Step;
use crate::base::span::Span;
use crate::link::Link;
use crate::transport::{Endpoint, Transport};
use hashbrown::HashMap;
use std::sync::Arc;
use zerocopy::IntoBytes;

const MOST_LAYOUTS: usize = 32;
/// Each rank of a window may have a target keep an equal share of these steps, which take 10 MiB, or else the least share.
const MOST_STEPS: usize = 1 << 18;
const LEAST_SHARE: usize = 256;
const STEPS_PER_FRAGMENT: usize = LARGEST_PIECE / size_of::<EncodedStep>();

#[derive(Default)]
pub struct SentLayouts(HashMap<Endpoint, Vec<Arc<Layout>>>);

impl SentLayouts {
    /// Sends the layout unless the target has it, and gives its number. The command that names it must be sent next.
    pub fn name(
        &mut self,
        (transport, outbox): (&mut Transport<impl Link, impl Clock>, &mut Outbox),
        to: Endpoint,
        layout: &Arc<Layout>,
        ranks: usize,
    ) -> (Form, usize) {
        let kept = self.0.entry(to).or_default();
        if let Some(number) = kept.iter().position(|each| each == layout) {
            return (Form::Cached, number);
        }
        let (steps, share) = (layout.steps(), LEAST_SHARE.max(MOST_STEPS / ranks));
        let is_full = kept.len() == MOST_LAYOUTS
            || kept.iter().map(|each| each.steps().len()).sum::<usize>() + steps.len() > share;
        if is_full && steps.len() <= share {
            kept.clear();
        }
        let number = kept.len();
        for (at, some) in steps.chunks(STEPS_PER_FRAGMENT).enumerate() {
            let is_complete = ((at + 1) * STEPS_PER_FRAGMENT >= steps.len()).into();
            let (head, len) =
                (LayoutHead { number: number as u32, is_complete }, some.len() * size_of::<EncodedStep>());
            outbox.send(transport, (to, LAYOUT, size_of_val(&head) + len), |room| {
                let append = |room: Span, &step| room.append_bytes(EncodedStep::from(step).as_bytes());
                some.iter().fold(room.append_bytes(head.as_bytes()), append);
            });
        }
        transport.counters.layouts_sent += 1;
        if steps.len() > share {
            return (Form::CachedOnce, number);
        }
        kept.push(layout.clone());
        (Form::Cached, number)
    }

    pub fn forget(&mut self, is_lost: impl Fn(Endpoint) -> bool) {
        self.0.retain(|&peer, _| !is_lost(peer));
    }
}

#[derive(Default)]
struct FromOneOrigin {
    kept: Vec<Arc<Layout>>,
    arriving: Vec<Step>,
}

#[derive(Default)]
pub struct ReceivedLayouts(HashMap<Endpoint, FromOneOrigin>);

impl ReceivedLayouts {
    /// Gives `None` if the fragment is malformed.
    pub fn receive(&mut self, from: Endpoint, mut bytes: Span) -> Option<()> {
        let LayoutHead { number, is_complete } = wire::read(&mut bytes)?;
        let FromOneOrigin { kept, arriving } = self.0.entry(from).or_default();
        while bytes.len() > 0 {
            arriving.push(wire::read::<EncodedStep>(&mut bytes)?.into());
        }
        if is_complete != 0 {
            let steps = std::mem::take(arriving);
            kept.truncate(Some(number as usize).filter(|&number| number <= kept.len().min(MOST_LAYOUTS))?);
            kept.push(Arc::new(Layout::new(steps.len(), |at| steps[at])?));
        }
        Some(())
    }

    pub fn find(&mut self, from: Endpoint, form: Form, number: usize) -> Option<Arc<Layout>> {
        let kept = &mut self.0.get_mut(&from)?.kept;
        if form == Form::CachedOnce { kept.pop() } else { kept.get(number).cloned() }
    }

    pub fn forget(&mut self, is_lost: impl Fn(Endpoint) -> bool) {
        self.0.retain(|&peer, _| !is_lost(peer));
    }
}
