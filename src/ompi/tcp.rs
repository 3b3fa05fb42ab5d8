//! The TCP link under Open MPI: its parameters, when a rank listens, and who says that the job has fallen back.

use super::Family;
use super::host::Host;
use super::layout::{PROC_ON_HOST, Proc, ProcName, SUCCESS};
use super::modex::Topic;
use super::site::{Site, without_comment};
use super::symbols::Symbols;
use crate::base::error::{Result, tell_user};
use crate::base::settings::{Key, Settings, parse_number};
use crate::engine::Engine;
use crate::link::address::Address;
use crate::link::tcp::Pattern;
use crate::transport::Endpoint;
use std::collections::HashSet;
use std::ffi::c_int;

/// Rank 0 looks up the addresses of so many ranks one by one. Beyond them it assumes that hosts are as full as its own.
const FULLY_SURVEYED: usize = 1024;
/// Open MPI's default for the lowest port.
const FIRST_PORT: u64 = 1024;

/// Whether Open MPI's own TCP BTL is among those that it has loaded.
pub fn has_tcp_btl(host: &Host) -> bool {
    // SAFETY: the name is a C string, and the index is ours.
    unsafe { (host.find_variable)(c"btl_tcp_if_include".as_ptr(), &mut 0) == SUCCESS }
}

/// Fills the link's unchosen settings from the TCP BTL's parameters. As there, a bad value is only worth a warning.
/// The range of ports is left to that BTL if it is sure to carry the traffic, since the range may have none to spare.
pub fn fill(settings: &mut Settings, site: &Site, has_tcp_btl: bool) -> Result<Vec<String>> {
    let text = |name: &str| {
        let value = without_comment(&site.0.get(name)?.value).trim().trim_matches(['"', '\'']);
        (!value.is_empty()).then_some(value)
    };
    let lists = [(Key::TcpIfInclude, "btl_tcp_if_include"), (Key::TcpIfExclude, "btl_tcp_if_exclude")];
    let mut warnings = Vec::new();
    if !lists.iter().any(|&(key, _)| settings.is_chosen(key))
        && let Some((key, name, list)) = lists.iter().find_map(|&(key, name)| Some((key, name, text(name)?)))
    {
        let (good, bad): (Vec<_>, Vec<_>) = list.split([',', ' ']).partition(|item| Pattern::parse(item).is_some());
        warnings.extend(bad.iter().map(|item| format!("{name} has {item:?}, which is no interface or network")));
        // A list with nothing valid in it allows no interface that leads out.
        settings.set(key, name, &if good.is_empty() { "lo".into() } else { good.join(",") })?;
    }
    let bounds = |family| ["min", "range"].map(|part| text(&format!("btl_tcp_port_{part}_{family}")));
    let is_for_the_btl = has_tcp_btl && text("pml") == Some("ob1");
    if let Some([first, count]) = ["v4", "v6"].map(bounds).into_iter().find(|bounds| *bounds != [None; 2])
        && !settings.is_chosen(Key::TcpPorts)
        && !is_for_the_btl
    {
        match (first.map_or(Some(FIRST_PORT), parse_number), count.map_or(Some(u64::MAX), parse_number)) {
            // Port 0 lets the kernel choose there too.
            (Some(0), _) => {}
            (Some(first @ ..=0xffff), Some(count @ 1..)) => {
                let last = first.saturating_add(count - 1).min(0xffff);
                settings.set(Key::TcpPorts, "btl_tcp_port_min_v4", &format!("{first}-{last}"))?;
            }
            _ => warnings.push("btl_tcp_port_min and btl_tcp_port_range make no range of ports, so any is used".into()),
        }
    }
    Ok(warnings)
}

/// Listens if one of `procs` may be on another host, or on the PML's first call if any rank of the job is. Rank 0 then
/// also tells the user if the job falls back on TCP.
///
/// # Safety
/// `procs` must be what the PML has given to `add_procs`. On its first call they include all on this host.
pub unsafe fn prepare(
    host: &Host,
    engine: &Engine,
    family: Family,
    procs: &[*const Proc],
    is_first: bool,
) -> Result<()> {
    // An entry with its lowest bit set is only the name of a process.
    let is_only_a_name = |proc: &*const Proc| proc.addr() & 1 == 1;
    if procs.iter().any(is_only_a_name) {
        engine.listen()?;
    }
    if !is_first {
        return Ok(());
    }
    // SAFETY: the caller's promise, and the symbol has that type in both series.
    let (neighbours, size) = unsafe {
        let known = procs.iter().filter(|proc| !is_only_a_name(proc)).map(|&proc| &*proc);
        let size = Symbols::open().find::<unsafe extern "C" fn() -> c_int>(c"ompi_proc_world_size")?();
        (known.filter(|proc| proc.locality & PROC_ON_HOST != 0 || proc.name == host.own_name()).count(), size as usize)
    };
    if neighbours < size {
        engine.listen()?;
    }
    if host.own_name().rank == 0 && engine.has_tcp() {
        survey(host, engine, family, size, neighbours.max(1));
    }
    Ok(())
}

/// Adds one rank of each other host, or two if only some of its ranks have RDMA. A host without RDMA, or without a
/// cable, shows to any other, so no second rank need speak.
fn survey(host: &Host, engine: &Engine, family: Family, size: usize, stride: usize) {
    let ranks = (1..size.min(FULLY_SURVEYED)).chain((FULLY_SURVEYED..size).step_by(stride));
    let look_up = |rank| host.modex.look_up(Topic::Address(family), ProcName { rank: rank as u32, ..host.own_name() });
    let mut seen = HashSet::new();
    let is_new = |peer: &Address| {
        !engine.address.place.can_share_with(&peer.place)
            && seen.insert((peer.host_name.clone(), peer.rdma_listing().is_empty()))
    };
    let addresses = Vec::from_iter(ranks.filter_map(|rank| Address::decode(&look_up(rank)?).ok()).filter(is_new));
    engine.fallback_line(&addresses, &engine.add_peers(&addresses)).into_iter().for_each(tell_user);
}

/// No survey covers the ranks of another job, so each host that reaches one by TCP says so.
pub fn tell_of_other_job(host: &Host, engine: &Engine, name: ProcName, address: &Address, added: &Result<Endpoint>) {
    if name.job != host.own_name().job {
        engine.warn_of_fallback(std::slice::from_ref(address), std::slice::from_ref(added));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ompi::site::Parameter;

    #[test]
    fn the_parameters_of_the_tcp_btl_fill_what_is_unchosen() {
        for (own, given, expected) in [
            ("", "if_include=eth0,192.0.2.0/24 if_exclude=ib0", "eth0,192.0.2.0/24||any|0"),
            ("tcp_if_exclude=a", "if_include=eth0 port_min_v4=5000", "|a|5000-65535|0"),
            ("", "if_exclude=lo,192.0.2.0/99 port_min_v6=5000 port_range_v6=10", "|lo|5000-5009|1"),
            ("tcp_ports=7", "if_include=x/y port_range_v4=10", "lo||7|1"),
            ("", "port_range_v4=10", "||1024-1033|0"),
            ("", "port_min_v4=many", "||any|1"),
        ] {
            let parameters = given.split(' ').map(|each| each.split_once('=').unwrap());
            let parameter =
                |(name, value): (_, &str)| (format!("btl_tcp_{name}"), Parameter { value: value.into(), file: None });
            let (site, mut settings) = (Site(parameters.map(parameter).collect()), Settings::parse(own).unwrap());
            let warnings = fill(&mut settings, &site, true).unwrap();
            let texts = [Key::TcpIfInclude, Key::TcpIfExclude, Key::TcpPorts].map(|key| settings.text(key));
            assert_eq!(format!("{}|{}", texts.join("|"), warnings.len()), expected);
        }
    }
}
