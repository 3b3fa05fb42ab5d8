//! What the user is told about routes and rails.

use crate::base::error::Error;
use crate::device::Device;
use crate::device::port::Route;
use crate::link::rdma::iface::Iface;
use crate::link::{Notice, PeerIndex};
use hashbrown::HashMap;
use std::collections::BTreeSet;

pub const BY_DATAGRAMS: &str = ", by datagrams";

#[derive(Default)]
pub struct Announcer {
    /// What the user was last told of each route.
    rails_up: HashMap<Route, bool>,
    /// For the report: each host, with each route that has been in use to it.
    routes_used: BTreeSet<(Box<str>, String)>,
    /// The host of each peer, which only the report needs.
    hosts: HashMap<PeerIndex, Box<str>>,
    warnings_given: Vec<&'static str>,
}

/// Describes a route, and says whether it passes through a proxy.
pub fn describe(iface: &Iface<impl Device>, route: Route, manner: &str) -> String {
    let through = ["", ", through the proxy", ", in bulk through the proxy"][iface.own.mode as usize];
    route.describe(iface.domain.ports()) + manner + through
}

impl Announcer {
    pub fn note_host(&mut self, iface: &Iface<impl Device>, peer: PeerIndex, host: &str) {
        self.hosts.extend(iface.config.records_routes.then(|| (peer, host.into())));
    }

    pub fn record_route(&mut self, iface: &Iface<impl Device>, peer: PeerIndex, route: Route, manner: &str) {
        self.routes_used.extend(self.hosts.get(&peer).map(|host| (host.clone(), describe(iface, route, manner))));
    }

    /// `by_datagrams` are the peers that have never had a connection, with their routes.
    pub fn routes_used(
        &self,
        iface: &Iface<impl Device>,
        by_datagrams: impl Iterator<Item = (PeerIndex, Route)>,
    ) -> BTreeSet<(Box<str>, String)> {
        let others = by_datagrams
            .filter_map(|(peer, route)| Some((self.hosts.get(&peer)?.clone(), describe(iface, route, BY_DATAGRAMS))));
        self.routes_used.iter().cloned().chain(others).collect()
    }

    /// Gives only the first warning that begins with these words.
    pub fn warn(&mut self, iface: &mut Iface<impl Device>, subject: &'static str, details: String) {
        if !self.warnings_given.contains(&subject) {
            self.warnings_given.push(subject);
            iface.agenda.notify(Notice::Warning(format!("{subject}: {details}")));
        }
    }

    /// Tells the user that a route has failed. That happens once for the route, and not again for each process behind
    /// it.
    pub fn note_rail_down(&mut self, iface: &mut Iface<impl Device>, route: Route, cause: &Error) {
        if self.rails_up.insert(route.without_service(), false) != Some(false) {
            let text = format!("stopped using {}: {cause}", route.describe(iface.domain.ports()));
            iface.agenda.notify(Notice::Change(text));
        }
    }

    pub fn note_rail_up(&mut self, iface: &mut Iface<impl Device>, route: Route, takes_over: bool) {
        let before = self.rails_up.get(&route.without_service());
        if before == Some(&false) || (before.is_none() && takes_over) {
            self.rails_up.insert(route.without_service(), true);
            iface.agenda.notify(Notice::Change(format!("now using {}", route.describe(iface.domain.ports()))));
        }
    }
}
