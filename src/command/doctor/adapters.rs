//! The adapters and their ports: what the kernel has, and what ferrule makes of it.

use super::{Findings, install};
use crate::base::error::{Error, Status};
use crate::base::settings::{Key, Settings};
use crate::command::output::quoted_text;
use crate::device::Device;
use crate::device::options::Options;
use crate::device::port::{Gid, Port, Protocol};
use crate::device::verbs::Verbs;
use crate::device::verbs::host::{attribute, has_adapters};
use crate::link::all::Allowed;
use serde::Serialize;

const TOPIC: &str = "RDMA";

#[derive(Serialize)]
pub struct PortFacts {
    name: String,
    link_layer: String,
    protocol: &'static str,
    gigabits: u16,
    mtu: u32,
    gid_index: u8,
    gid: String,
    why_this_gid: &'static str,
}

fn entries(folder: &str) -> Vec<String> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<String> = entries.map(|entry| entry.file_name().to_string_lossy().into()).collect();
    names.sort();
    names
}

/// An attribute of a port, which is given as adapter:number.
fn of_port(port: &str, path: &str) -> Option<String> {
    let (adapter, number) = port.split_once(':')?;
    attribute(adapter, &format!("ports/{number}/{path}"))
}

/// As a word for a command.
fn interface_of(port: &str) -> String {
    let of_device = || entries(&format!("/sys/class/infiniband/{}/device/net", port.split(':').next()?)).pop();
    quoted_text(&of_port(port, "gid_attrs/ndevs/0").or_else(of_device).unwrap_or("INTERFACE".into()))
}

fn reason_for(gid: &Gid, settings: &Settings) -> &'static str {
    match gid.protocol {
        Protocol::Iwarp => "iWARP uses the interface's IP address",
        _ if settings.text(Key::GidIndex).parse::<u8>().is_ok() => "gid_index names it",
        Protocol::InfiniBand => "it is the port's own",
        Protocol::RoceV1 => "the port has no RoCE v2 address",
        Protocol::RoceV2 if gid.is_link_local() => "the port has only a link-local address",
        Protocol::RoceV2 if gid.is_ipv4() => "RoCE v2 over IPv4 is routable, and comes first",
        Protocol::RoceV2 => "RoCE v2 is routable, and the port has no IPv4 address",
    }
}

pub fn describe(found: &mut Findings, port: &Port, settings: &Settings) {
    let (name, gid, mtu) = (port.name.to_string(), &port.gids[0], 128 << port.mtu);
    let is_ethernet = gid.protocol != Protocol::InfiniBand;
    let (link_layer, protocol) = (if is_ethernet { "Ethernet" } else { "InfiniBand" }, gid.protocol.name());
    let (gigabits, why_this_gid) = (port.gigabits, reason_for(gid, settings));
    let others = if port.gids.len() > 1 { "; the others are tried if a peer does not answer there" } else { "" };
    found.ok(
        &name,
        format!("active, {protocol} on {link_layer}, {gigabits} Gb/s, MTU {mtu}\n{gid}: {why_this_gid}{others}"),
    );
    let interface = interface_of(&name);
    if gid.is_link_local() {
        found.warning(
            &name,
            "it has no IP address, and reaches only its own segment",
            format!("sudo ip address add ADDRESS/PREFIX dev {interface}"),
        );
    } else if is_ethernet && gid.protocol != Protocol::Iwarp && mtu < 4096 && !settings.is_chosen(Key::Mtu) {
        let fix = format!("sudo ip link set dev {interface} mtu 9000  # on every host and switch");
        found.warning(&name, "an MTU of 4096 is faster, and needs jumbo frames", fix);
    }
    let (link_layer, gid_index, gid) = (link_layer.into(), gid.index, gid.bytes.to_canonical().to_string());
    found.ports.push(PortFacts { name, link_layer, protocol, gigabits, mtu, gid_index, gid, why_this_gid });
}

fn explain(found: &mut Findings, obstacle: &Error, has_others: bool) {
    let text = obstacle.to_string();
    let (name, why) = text.split_once(": ").unwrap_or((TOPIC, &text));
    let is_infiniband = of_port(name, "link_layer").is_some_and(|layer| layer == "InfiniBand");
    let fix = match why {
        _ if why.contains("left out") => return found.note(name, why),
        // The finding on memlock has the command.
        _ if obstacle.status() == Status::NoMemory => return found.note(name, why),
        _ if why.contains("not active") && of_port(name, "state").is_some_and(|state| state.contains("INIT")) => {
            "sudo systemctl start opensm  # on one host of the fabric".into()
        }
        _ if why.contains("not active") && is_infiniband => {
            format!("ibstat {}  # and check the cable", name.replace(':', " "))
        }
        _ if why.contains("not active") => {
            format!("sudo ip link set dev {} up  # and check the cable", interface_of(name))
        }
        _ if why.contains("IP address") => format!("sudo ip address add ADDRESS/PREFIX dev {}", interface_of(name)),
        _ if why.contains("librdmacm") => install("librdmacm1", "librdmacm"),
        _ if why.contains("GID") || why.contains("pkey") => {
            format!("ibv_devinfo -v -d {}  # and correct the setting", name.replace(':', " -i "))
        }
        _ => "sudo chmod a+rw /dev/infiniband/uverbs* /dev/infiniband/rdma_cm".into(),
    };
    let text = format!("not used: {why}");
    if has_others { found.warning(name, text, fix) } else { found.problem(name, text, fix) }
}

pub fn examine(found: &mut Findings, settings: &Settings) {
    let names = entries("/sys/class/infiniband");
    let listed = names.join(", ");
    if names.is_empty() && !has_adapters() {
        return match Allowed::read(settings).is_ok_and(|links| !links.tcp) {
            true => found.warning(
                TOPIC,
                "there is no adapter, and `links` forbids TCP, so a job on several hosts will fail",
                "export FERRULE_LINKS=shm,rdma,tcp  # or correct that setting where it stands",
            ),
            false => found.note(TOPIC, "there is no adapter, so traffic between hosts will use TCP"),
        };
    } else if !has_adapters() {
        return found.problem(
            TOPIC,
            format!("the kernel has {listed}, but offers programs none"),
            "sudo modprobe -a ib_uverbs rdma_ucm",
        );
    } else if entries("/dev/infiniband").is_empty() {
        let fix = "docker run --device /dev/infiniband ...  # or use `ferrule proxy`";
        return found.problem(TOPIC, format!("the kernel has {listed}, but /dev/infiniband is not here"), fix);
    }
    let libraries = install("libibverbs1 ibverbs-providers librdmacm1", "libibverbs librdmacm");
    let (verbs, obstacles) = match Options::read(settings).and_then(Verbs::survey) {
        Ok(survey) => survey,
        Err(error) => return found.problem(TOPIC, error, libraries),
    };
    for adapter in verbs.adapters() {
        let (has, most_qps) = (if adapter.has_atomics { "with" } else { "without" }, adapter.most_qps);
        found.ok(&adapter.name, format!("an adapter {has} atomics, and with {most_qps} queue pairs"));
    }
    verbs.ports().iter().for_each(|port| describe(found, port, settings));
    obstacles.iter().for_each(|obstacle| explain(found, obstacle, !verbs.ports().is_empty()));
    if verbs.ports().is_empty() && obstacles.is_empty() {
        found.problem(TOPIC, format!("libibverbs has no driver for {listed}"), libraries);
    } else if verbs.ports().is_empty() && obstacles.iter().all(|obstacle| obstacle.to_string().contains("left out")) {
        found.problem(
            TOPIC,
            format!("the settings leave out all of {listed}"),
            "ibv_devices  # and correct if_include",
        );
    }
}
