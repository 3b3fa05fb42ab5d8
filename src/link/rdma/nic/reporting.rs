//! What the user is told about routes, rails and queues that were cut down.

use super::domain::Domain;
use crate::base::error::Error;
use crate::device::Device;
use crate::device::port::Route;
use crate::link::Notice;
use crate::link::address::Address;
use crate::link::rdma::queue_spec;

impl<D: Device> Domain<D> {
    /// Gives the words that end a route's description if the route passes through a proxy.
    pub fn through(&self) -> &'static str {
        ["", ", through the proxy", ", in bulk through the proxy"][self.own.mode as usize]
    }

    pub fn record_route(&mut self, to: &Address, route: Route, manner: &str) {
        if self.config.records_routes {
            self.routes_used
                .insert((to.host_name.clone(), route.describe(self.device.ports()) + manner + self.through()));
        }
    }

    pub fn warn_of_cut(&mut self, queues: &[queue_spec::QueueSpec]) {
        self.notices.extend(self.config.warning_of_cut(queues).map(Notice::Warning));
    }

    /// Tells the user that a route has failed. That happens once for the route, and not again for each process behind
    /// it.
    pub fn note_rail_down(&mut self, route: Route, cause: &Error) {
        if self.rails_up.insert(route.without_service(), false) != Some(false) {
            let text = format!("stopped using {}: {cause}", route.describe(self.device.ports()));
            self.notices.push_back(Notice::Change(text));
        }
    }

    pub fn note_rail_up(&mut self, route: Route, takes_over: bool) {
        let before = self.rails_up.get(&route.without_service());
        if before == Some(&false) || (before.is_none() && takes_over) {
            self.rails_up.insert(route.without_service(), true);
            self.notices.push_back(Notice::Change(format!("now using {}", route.describe(self.device.ports()))));
        }
    }
}
