//! What one process contributes to `ferrule run --report`.

use super::Engine;
use crate::transport::COUNTER_NAMES;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// What a line with a report begins with, after the name that all of ferrule's lines have.
pub const REPORT_MARK: &str = "report of a process: ";

#[derive(Serialize, Deserialize)]
pub struct ProcessReport {
    pub host: String,
    pub counters: BTreeMap<String, u64>,
    /// Each other host, with each route to it.
    pub routes: Vec<(Box<str>, String)>,
}

impl Engine {
    /// A line for the counters and one for each route, as launchers keep only short lines whole.
    pub fn report_lines(&self) -> Vec<String> {
        let mut state = self.enter();
        let counters = COUNTER_NAMES.iter().map(|name| name.to_string_lossy().into()).zip(state.counters()).collect();
        let routes = state.link.routes_used().into_iter().map(|route| (BTreeMap::new(), vec![route]));
        let line = |(counters, routes)| {
            let report = ProcessReport { host: self.address.host_name.to_string(), counters, routes };
            format!("{REPORT_MARK}{}", serde_json::to_string(&report).expect("its keys are text"))
        };
        std::iter::once((counters, Vec::new())).chain(routes).map(line).collect()
    }
}
