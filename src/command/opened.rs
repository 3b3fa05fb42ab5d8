//! An engine of the command's own, apart from the one that hosts share.
#![allow(unsafe_code)]

use crate::base::error::Result;
use crate::base::settings::Settings;
use crate::engine::{Engine, Service};
use std::sync::Arc;

pub struct Opened {
    pub engine: Arc<Engine>,
    _service: Service,
}

impl Opened {
    /// Only one thread at a time uses an engine here.
    pub fn new(settings: Settings) -> Result<Self> {
        // SAFETY: as the comment says.
        let (engine, _service) = unsafe { Engine::open(settings) }?;
        Ok(Self { engine, _service })
    }
}
