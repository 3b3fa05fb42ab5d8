//! Deciding which of Open MPI's processes ferrule reaches.

use super::{Btl, Role};
use crate::base::error::{Error, Result, Status, tell_user};
use crate::base::warning::warn_once_on_this_host;
use crate::engine::{Bypass, Engine};
use crate::link::address::Address;
use crate::ompi::Family;
use crate::ompi::layout::{HostEndpoint, Module, PROC_ON_HOST, Proc, ProcName, SUCCESS};
use crate::ompi::modex::Topic;
use crate::ompi::{serving, tcp, waiting};
use crate::transport::Endpoint;
use parking_lot::Mutex;
use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;

/// For each endpoint that Open MPI holds, its process, and in how many modules it holds it.
#[derive(Default)]
pub struct Procs(Mutex<HashMap<Endpoint, (*const Proc, u32)>>);

impl Procs {
    pub fn find(&self, endpoint: Endpoint) -> Option<*const Proc> {
        self.0.lock().get(&endpoint).map(|&(proc, _)| proc)
    }

    fn hold(&self, endpoint: Endpoint, proc: *const Proc) {
        self.0.lock().entry(endpoint).or_insert((proc, 0)).1 += 1;
    }

    /// Returns whether it was held.
    fn let_go(&self, endpoint: Endpoint) -> bool {
        let mut procs = self.0.lock();
        let Some((_, holds)) = procs.get_mut(&endpoint) else { return false };
        *holds -= 1;
        if *holds == 0 {
            procs.remove(&endpoint);
        }
        true
    }
}

impl Btl {
    /// The address at which this module should try to reach the peer, or `None` if the peer is for the other module.
    fn address_of(&self, engine: &Engine, role: Role, name: ProcName, on_this_node: bool) -> Option<Result<Address>> {
        let elsewhere = || Some(Err(Status::Unreachable.because("it is on another host")));
        if name == self.host.own_name() {
            // btl/self copies a self-send only once.
            return (role == Role::OneSided).then(|| Ok(engine.address.clone()));
        } else if name.job == self.host.own_name().job
            && !on_this_node
            && !(self.looks_abroad.load(Relaxed) && role == Role::OneSided)
        {
            // Looking its address up could cost a round trip to its host.
            return if self.looks_abroad.load(Relaxed) { None } else { elsewhere() };
        }
        let bytes = self
            .host
            .modex
            .look_up(Topic::Address(Family::Btl), name)
            .ok_or_else(|| Status::Unreachable.because("it does not use ferrule"));
        let address = match bytes.and_then(|bytes| Address::decode(&bytes)) {
            Ok(address) => address,
            Err(error) => return Some(Err(error)),
        };
        if !engine.address.place.can_share_with(&address.place) {
            return (role == Role::OneSided).then_some(Ok(address));
        }
        // Open MPI does not always know where another job's processes run.
        if on_this_node || address.host_name == engine.address.host_name { Some(Ok(address)) } else { elsewhere() }
    }

    /// Under any other PML only windows use the BTL, and each needs one BTL that reaches all of its ranks.
    fn leaves_tcp_to_open_mpi(&self) -> bool {
        self.host.has_selected_ob1() && tcp::has_tcp_btl(self.host)
    }

    /// # Safety
    /// `procs` must be the first that Open MPI adds, with no MPI call under way if it has selected ob1.
    unsafe fn begin(&self, engine: &Engine, procs: &[*const Proc]) -> Result<()> {
        if self.leaves_tcp_to_open_mpi() {
            engine.forgo_tcp();
        }
        self.looks_abroad.fetch_or(engine.has_tcp(), Relaxed);
        if self.host.has_selected_ob1() {
            // SAFETY: the caller's promise.
            unsafe {
                serving::begin(&self.member);
                waiting::start(self.host, engine, procs);
                tcp::prepare(self.host, engine, Family::Btl, procs, true)?;
            }
        }
        Ok(())
    }

    /// Says once why RDMA is not used where the user will expect it. A peer without ports speaks for itself.
    fn warn(&self, engine: &Engine, peer: &Address, error: &Error) {
        let (own, has_tcp) = (&engine.address, self.leaves_tcp_to_open_mpi());
        // When the job goes on, the other host sees the same and need not say it too.
        let is_ours_to_say = own.rdma_listing().is_empty()
            || !has_tcp
            || (!peer.rdma_listing().is_empty() && own.host_name <= peer.host_name);
        if self.looks_abroad.load(Relaxed) && is_ours_to_say && !own.place.can_share_with(&peer.place) {
            let sequel = if has_tcp { ". TCP is used instead" } else { "" };
            warn_once_on_this_host("unreachable", &format!("{own} {error}{sequel}"));
        }
    }

    fn tell_path(&self, engine: &Engine, peer: ProcName, reached: &Result<Endpoint>) {
        let path = reached.clone().and_then(|endpoint| engine.describe(endpoint));
        let path = path.unwrap_or_else(|error| format!("left to other BTLs: {error}"));
        tell_user(format_args!("{}: {path}", self.host.name_pair(peer)));
    }
}

/// `reachable` is NULL when a peer is added at its first use; the endpoint alone then tells.
pub unsafe extern "C" fn add_procs(
    module: *mut Module,
    count: usize,
    procs: *const *const Proc,
    endpoints: *mut HostEndpoint,
    reachable: *mut c_void,
) -> c_int {
    // SAFETY: called through a module, with arrays of `count` elements and a bitmap that is NULL or as long.
    unsafe {
        let btl = Btl::get();
        let role = if module == btl.module(Role::Local) { Role::Local } else { Role::OneSided };
        btl.run(|engine| {
            if count > 0 && !btl.has_procs.swap(true, Relaxed) {
                btl.begin(engine, std::slice::from_raw_parts(procs, count))?;
            }
            let (mut addresses, mut ours) = (Vec::new(), Vec::new());
            for at in 0..count {
                let proc = *procs.add(at);
                *endpoints.add(at) = HostEndpoint::NONE;
                let address = btl.address_of(engine, role, (*proc).name, (*proc).locality & PROC_ON_HOST != 0);
                ours.extend(address.map(|address| (at, proc, address.map(|address| addresses.push(address)))));
            }
            let mut added = engine.add_peers(&addresses).into_iter().zip(&addresses);
            for (at, proc, has_address) in ours {
                let name = (*proc).name;
                let reached = has_address.and_then(|()| {
                    let (outcome, address) = added.next().expect("each address has an outcome");
                    tcp::tell_of_other_job(btl.host, engine, name, address, &outcome);
                    outcome.inspect_err(|error| btl.warn(engine, address, error))
                });
                let other_version = reached.as_ref().is_err_and(|error| error.status() == Status::BadAddress);
                // Each peer is told of once, by the module that would carry its messages.
                let is_told_here = role == reached.as_ref().map_or(Role::OneSided, |&endpoint| btl.role_for(endpoint));
                if is_told_here && name != btl.host.own_name() && (btl.member.verbose >= 1 || other_version) {
                    btl.tell_path(engine, name, &reached);
                }
                if reached.is_err() && btl.host.has_selected_ob1() {
                    Bypass::SomePeers.note();
                }
                let Ok(endpoint) = reached.inspect_err(|_| waiting::note_other_transport()) else { continue };
                btl.procs.hold(endpoint, proc);
                *endpoints.add(at) = HostEndpoint::new(endpoint, role);
                if !reachable.is_null() {
                    (btl.host.set_bit)(reachable, at as c_int);
                }
            }
            Ok(SUCCESS)
        })
    }
}

pub unsafe extern "C" fn del_procs(
    _: *mut Module,
    count: usize,
    _: *const *const Proc,
    endpoints: *const HostEndpoint,
) -> c_int {
    // SAFETY: called through a module, with `count` endpoints.
    unsafe {
        let btl = Btl::get();
        btl.run(|engine| {
            for endpoint in (0..count).map(|at| (*endpoints.add(at)).peer()).filter(|&each| btl.procs.let_go(each)) {
                engine.delete_peer(endpoint)?;
            }
            Ok(SUCCESS)
        })
    }
}
