//! Asking a peer for its listing. A link that knows a caller only by the route that it came on could neither stripe
//! transfers to it nor find it again after that route has failed.

use super::chunk;
use super::wire::{ASK_FOR_LISTING, LISTING};
use crate::base::error::Result;
use crate::base::span::Span;
use crate::link::{Destination, Link};

/// A part begins with its offset and the length of the whole.
type Head = [u16; 2];

#[derive(Clone, Copy)]
pub enum Exchange {
    Question,
    /// So many bytes have gone.
    Answer(usize),
}

impl Exchange {
    /// Sends as much as the link takes, and returns whether that was all.
    #[cold]
    pub fn send(&mut self, link: &mut impl Link, to: Destination<'_>) -> Result<bool> {
        let Self::Answer(sent) = self else { return link.send(to, ASK_FOR_LISTING, 0, |_| {}) };
        let listing = link.own_listing().unwrap_or_default();
        while *sent < listing.len() {
            let part = &listing[*sent..][..chunk(link, to.peer, size_of::<Head>(), listing.len() - *sent)];
            let head: [u8; 4] = zerocopy::transmute!([*sent as u16, listing.len() as u16]);
            if !link
                .send(to, LISTING, head.len() + part.len(), |room| _ = room.append_bytes(&head).append_bytes(part))?
            {
                return Ok(false);
            }
            *sent += part.len();
        }
        Ok(true)
    }
}

/// Gives a part's offset, the length of the whole, and the part.
pub fn read_part(bytes: Span) -> Option<((usize, usize), Vec<u8>)> {
    let [offset, whole]: Head = zerocopy::transmute!(bytes.read::<4>()?);
    Some(((offset.into(), whole.into()), bytes.skip(size_of::<Head>()).to_vec()))
}
