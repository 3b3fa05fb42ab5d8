//! What the user is told about routes and rails.

use crate::base::error::Error;
use crate::device::Device;
use crate::device::port::Route;
use crate::link::Notice;
use crate::link::rdma::iface::Iface;
use hashbrown::HashMap;
use std::collections::BTreeSet;

#[derive(Default)]
pub struct Announcer {
    /// What the user was last told of each route.
    rails_up: HashMap<Route, bool>,
    /// For the report: each host, with each route that has been in use to it.
    routes_used: BTreeSet<(Box<str>, String)>,
    warnings_given: Vec<&'static str>,
}

/// Describes a route, and says whether it passes through a proxy.
pub fn describe(iface: &Iface<impl Device>, route: Route, manner: &str) -> String {
    let through = ["", ", through the proxy", ", in bulk through the proxy"][iface.own.mode as usize];
    route.describe(iface.domain.ports()) + manner + through
}

impl Announcer {
    pub fn routes_used(&self) -> BTreeSet<(Box<str>, String)> {
        self.routes_used.clone()
    }

    pub fn record_route(&mut self, iface: &Iface<impl Device>, host: &str, route: Route, manner: &str) {
        self.routes_used.extend(iface.config.records_routes.then(|| (host.into(), describe(iface, route, manner))));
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
