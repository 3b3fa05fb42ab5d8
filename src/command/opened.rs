//! An engine of the command's own, apart from the one that hosts share.
#![allow(unsafe_code)]

use crate::base::error::Result;
use crate::base::settings::{Settings, variable};
use crate::engine::{Engine, Service};
use crate::ompi::openib;
use crate::ompi::site::Site;
use std::sync::Arc;

/// Gives the settings that a job's ranks would have, and the warnings about them.
pub fn settings_of(site: &Site) -> Result<(Settings, Vec<String>)> {
    let mut settings =
        site.own_settings()?.or_variables(|name| variable(&format!("FI_{name}")).or_else(|| variable(name)))?;
    let warnings = openib::fill(&mut settings, site)?;
    Ok((settings, warnings))
}

pub struct Opened {
    pub engine: Arc<Engine>,
    _service: Service,
}

impl Opened {
    /// Only one thread at a time uses an engine here.
    pub fn new(settings: Settings) -> Result<Self> {
        // SAFETY: as the comment says.
        let (engine, _service) = unsafe { Engine::open(settings) }?;
        // The commands that add peers are there to try RDMA, and TCP would hide its faults.
        engine.forgo_tcp();
        Ok(Self { engine, _service })
    }
}
