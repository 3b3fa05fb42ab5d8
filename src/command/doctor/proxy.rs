//! The proxy, if the settings name one.

use super::{Findings, adapters};
use crate::base::settings::{Key, Settings};
use crate::command::output::{bytes, quoted_text};
use crate::device::Device;
use crate::device::proxy::{Mode, Proxy};

const TOPIC: &str = "proxy";
/// Where the systemd unit has it listen.
const USUAL_SOCKET: &str = "/run/ferrule/proxy.sock";

pub fn examine(found: &mut Findings, settings: &Settings) {
    let (mode, path) = (Mode::read(settings), settings.text(Key::Proxy));
    if mode == Mode::Direct {
        if std::path::Path::new(USUAL_SOCKET).exists() {
            found.note(TOPIC, format!("one is at {USUAL_SOCKET}, and is used only if the setting `proxy` names it"));
        }
        return;
    }
    let proxy = match Proxy::open(settings) {
        Ok(proxy) => proxy,
        Err(error) => {
            let group = if error.to_string().contains("--group") { " --group \"$(id -g)\"" } else { "" };
            let fix = format!(
                "ferrule proxy --socket {}{group}  # outside the sandbox, in place of any that runs",
                quoted_text(path)
            );
            return found.problem(TOPIC, error, fix);
        }
    };
    let (welcome, mode) = (proxy.welcome(), settings.choice(Key::ProxyMode));
    let (others, quota) = (welcome.clients - 1, bytes(welcome.quota as u64));
    found.ok(
        TOPIC,
        format!("ferrule {} at {path}, in {mode} mode; other clients: {others}; quota: {quota}", welcome.release),
    );
    proxy.ports().iter().filter(|_| mode == "whole").for_each(|port| adapters::describe(found, port, settings));
}
