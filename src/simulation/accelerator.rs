//! A device whose addresses fault when touched, and whose copies happen late and in any order.

use crate::base::error::Result;
use crate::base::span::Span;
use crate::device::DmaBuf;
use crate::memory::{Accelerator, Copy, CopyId};
use fastrand::Rng;
use slab::Slab;

pub struct SlowDevice {
    copies: Slab<Copy>,
    random: Rng,
}

impl SlowDevice {
    pub fn new(random: Rng) -> Box<Self> {
        Box::new(Self { copies: Slab::new(), random })
    }
}

impl Accelerator for SlowDevice {
    fn holds(&mut self, memory: Span) -> bool {
        memory.aliased().start() < memory.start()
    }

    fn start_copy(&mut self, copy: Copy) -> Result<CopyId> {
        assert!(self.holds(copy.device) && copy.device.len() <= copy.staging.len());
        Ok(self.copies.insert(copy) as CopyId)
    }

    fn has_ended(&mut self, copy: CopyId) -> Result<bool> {
        if self.random.u8(..3) > 0 {
            return Ok(false);
        }
        let Copy { device, staging, is_to_device } = self.copies.remove(copy as usize);
        let (device, staging) = (device.aliased(), staging.take(device.len()));
        _ = if is_to_device { device.append(staging) } else { staging.append(device) };
        Ok(true)
    }

    /// The simulation frees no device memory.
    fn allocation(&mut self, memory: Span) -> Option<u64> {
        memory.len().is_multiple_of(2).then_some(0)
    }

    fn export(&mut self, _: Span) -> Option<DmaBuf> {
        (self.random.u8(..4) > 0).then(|| DmaBuf { file: std::fs::File::open("/dev/null").unwrap().into(), offset: 0 })
    }
}
