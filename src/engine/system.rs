//! The operating system as the engine's platform.

use super::state::Platform;
use crate::base::clock::SystemClock;
use crate::base::ticker::Ticker;
use crate::link::all::Links;
use crate::link::shm::Mailbox;
use crate::link::shm::shared::Shelf;
use std::sync::Arc;
use std::time::Duration;

pub struct System {
    pub(super) mailbox: Mailbox,
    pub(super) shelf: Shelf,
    pub(super) ticker: Arc<Ticker>,
}

impl Platform for System {
    type Links = Links;
    type Clock = SystemClock;

    const LINGER: Duration = Duration::from_micros(30);

    fn has_sleepers(&self) -> bool {
        self.mailbox.has_sleepers()
    }

    #[inline(always)]
    fn wake_sleepers(&self) {
        self.mailbox.wake_sleepers();
    }

    fn request_tick(&self) {
        self.ticker.arm();
    }
}
