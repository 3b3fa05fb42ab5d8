//! Addresses and endpoints.

use super::call::{FERRULE_NO_ENDPOINT, call, ferrule_endpoint_t, ferrule_t, required};
use crate::base::error::{Result, Status, tell_user};
use crate::engine::Engine;
use crate::link::address::Address;
use crate::transport::Endpoint;
use std::ffi::{c_int, c_void};

/// No address is longer than this, on any host and in any release, so a launcher may exchange slots of this size.
pub const FERRULE_MAX_ADDRESS_LENGTH: usize = 8192;

/// Where an address's bytes lie. They are plain data, for the host to pass to peers by any means.
#[repr(C)]
pub struct ferrule_address_t {
    pub bytes: *const c_void,
    pub length: usize,
}

/// This engine's address. It holds a secret: whoever has it can connect (on this host, only as the same user).
///
/// Ownership: the bytes last until `ferrule_finalize`. Threads: the usual rule. Errors: INVALID.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_address(ferrule: *mut ferrule_t, address: *mut ferrule_address_t) -> c_int {
    // SAFETY: the pointers are NULL or valid.
    unsafe {
        call(ferrule, |ferrule, _| {
            if ferrule.address.len() > FERRULE_MAX_ADDRESS_LENGTH {
                return Err(Status::Internal.because("the address is longer than FERRULE_MAX_ADDRESS_LENGTH"));
            }
            let own = ferrule_address_t { bytes: ferrule.address.as_ptr().cast(), length: ferrule.address.len() };
            required(address, "address")?.write(own);
            Ok(())
        })
    }
}

/// Turns `count` addresses, which may include the engine's own, into endpoints. Nothing is connected until first use.
///
/// An address that fails gets `FERRULE_NO_ENDPOINT`; the others are still added, and the first error is returned.
/// New hosts are all probed together, which takes `probe_ms` if RDMA does not lead to some of them.
/// Adding a peer again gives the same endpoint and takes another reference.
///
/// Ownership: the addresses are copied. Threads: the usual rule. Errors: INVALID, BAD_ADDRESS, UNREACHABLE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_add_procs(
    ferrule: *mut ferrule_t,
    count: usize,
    addresses: *const ferrule_address_t,
    endpoints: *mut ferrule_endpoint_t,
) -> c_int {
    // SAFETY: the pointers are NULL or valid, for `count` elements, and so are the addresses' bytes.
    unsafe {
        call(ferrule, |ferrule, engine| {
            if count == 0 {
                return Ok(());
            }
            let (addresses, endpoints) = (required(addresses, "addresses")?, required(endpoints, "endpoints")?);
            let decode = |at| {
                let ferrule_address_t { bytes, length } = addresses.add(at).read();
                Address::decode(std::slice::from_raw_parts(required(bytes, "bytes")?.as_ptr().cast(), length))
            };
            let mut valid = Vec::new();
            let checks: Vec<_> = (0..count).map(|at| decode(at).map(|address| valid.push(address))).collect();
            let added = engine.add_peers(&valid);
            engine.warn_of_fallback(&valid, &added);
            let (mut added, mut outcome) = (added.into_iter(), Ok(()));
            for (at, check) in checks.into_iter().enumerate() {
                let endpoint = check.and_then(|()| added.next().expect("each valid address has an outcome"));
                endpoints.add(at).write(endpoint.as_ref().map_or(FERRULE_NO_ENDPOINT, |endpoint| endpoint.0));
                let told = endpoint.and_then(|endpoint| tell_path(ferrule, engine, endpoint));
                outcome = outcome.and(told.map_err(|error| error.within(format_args!("address {at}"))));
            }
            outcome
        })
    }
}

fn tell_path(ferrule: &ferrule_t, engine: &Engine, endpoint: Endpoint) -> Result<()> {
    if ferrule.member.verbose >= 1 {
        tell_user(format_args!("{} reaches {}", engine.address, engine.describe(endpoint)?));
    }
    Ok(())
}

/// Gives up one reference to each endpoint, skipping `FERRULE_NO_ENDPOINT`.
///
/// Queued work is still sent, and what the peer sends is still delivered. After the last reference the peer's death
/// is no longer reported, and its memory is freed as soon as it has ended.
///
/// Ownership: an endpoint must not be used after its last reference. Threads: the usual rule. Errors: INVALID.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_del_procs(
    ferrule: *mut ferrule_t,
    count: usize,
    endpoints: *const ferrule_endpoint_t,
) -> c_int {
    // SAFETY: the pointers are NULL or valid, for `count` elements.
    unsafe {
        call(ferrule, |_, engine| {
            let mut outcome = Ok(());
            for at in 0..count {
                let endpoint = required(endpoints, "endpoints")?.add(at).read();
                if endpoint != FERRULE_NO_ENDPOINT {
                    outcome = outcome.and(engine.delete_peer(Endpoint(endpoint)));
                }
            }
            outcome
        })
    }
}
