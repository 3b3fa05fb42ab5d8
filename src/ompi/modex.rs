//! Publishing this process's address and looking up others'. In Open MPI these are macros, different in each series.

use super::Family;
use super::Series;
use super::layout::{Aligned, OPAL_BYTE_OBJECT, OpalPmix, OpalValue, PMIX_BYTE_OBJECT, PmixProc, PmixValue, ProcName};
use super::layout::{SCOPE_GLOBAL, SUCCESS};
use super::object::release;
use super::symbols::Symbols;
use crate::base::error::{Result, Status};
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{null, null_mut};

#[derive(Clone, Copy)]
pub enum Topic {
    /// The engine's address, if the process uses that component.
    Address(Family),
    /// A digest of the cores that the process may run on.
    Affinity,
    /// Present if the process takes part in ferrule's collectives while that component serves it.
    Collectives(Family),
}

impl Topic {
    fn key(self) -> &'static CStr {
        match self {
            Self::Address(Family::Btl) => c"ferrule.btl",
            Self::Address(Family::Mtl) => c"ferrule.mtl",
            Self::Affinity => c"ferrule.cpus",
            Self::Collectives(Family::Btl) => c"ferrule.btl.coll",
            Self::Collectives(Family::Mtl) => c"ferrule.mtl.coll",
        }
    }
}

pub enum Modex {
    Opal(*const OpalPmix),
    Pmix {
        put: unsafe extern "C" fn(u8, *const c_char, *mut PmixValue) -> c_int,
        get: unsafe extern "C" fn(*const PmixProc, *const c_char, *const c_void, usize, *mut *mut PmixValue) -> c_int,
        namespace_of: unsafe extern "C" fn(*mut u8, u32) -> c_int,
    },
}

impl Modex {
    pub fn find(series: Series, symbols: &Symbols) -> Result<Self> {
        // SAFETY: each field's type is that of its symbol in that series.
        unsafe {
            Ok(match series {
                Series::V4 => Self::Opal(symbols.find(c"opal_pmix")?),
                Series::V5 => Self::Pmix {
                    put: symbols.find(c"PMIx_Put")?,
                    get: symbols.find(c"PMIx_Get")?,
                    namespace_of: symbols.find(c"opal_pmix_convert_jobid")?,
                },
            })
        }
    }

    /// Open MPI commits it later.
    pub fn publish(&self, topic: Topic, address: &[u8]) -> Result<()> {
        let (bytes, size) = (address.as_ptr(), address.len());
        // SAFETY: both functions copy the value, and read only the fields that are set here.
        let code = unsafe {
            match *self {
                Self::Opal(table) => (*table).put.map_or(-1, |put| {
                    let (key, kind, size) = (topic.key().as_ptr(), OPAL_BYTE_OBJECT, Aligned(size as c_int));
                    put(
                        SCOPE_GLOBAL.into(),
                        &mut OpalValue { class: null(), list_item: [0; 4], key, kind, size, bytes, rest: [0; 8] },
                    )
                }),
                Self::Pmix { put, .. } => put(
                    SCOPE_GLOBAL,
                    topic.key().as_ptr(),
                    &mut PmixValue { kind: PMIX_BYTE_OBJECT, bytes, size, rest: 0 },
                ),
            }
        };
        if code == SUCCESS {
            Ok(())
        } else {
            Err(Status::System.because(format!("PMIx refused the address (error {code})")))
        }
    }

    /// `None` if that process has published nothing on that topic.
    pub fn look_up(&self, topic: Topic, name: ProcName) -> Option<Vec<u8>> {
        // SAFETY: on success each function gives a value of our own from malloc, which is read by its kind and freed.
        unsafe {
            let copy =
                |bytes: *const u8, size| (!bytes.is_null()).then(|| std::slice::from_raw_parts(bytes, size).to_vec());
            match *self {
                Self::Opal(table) => {
                    let mut found = null_mut();
                    let code = (*table).get?(&name, topic.key().as_ptr(), null_mut(), &mut found);
                    let value = found.as_ref().filter(|_| code == SUCCESS)?;
                    let address = (value.kind == OPAL_BYTE_OBJECT).then(|| copy(value.bytes, value.size.0 as usize));
                    release(found.cast());
                    address?
                }
                Self::Pmix { get, namespace_of, .. } => {
                    let (mut proc, mut found) = (PmixProc { namespace: [0; 256], rank: name.rank }, null_mut());
                    let named = namespace_of(proc.namespace.as_mut_ptr(), name.job) == SUCCESS;
                    let got = named && get(&proc, topic.key().as_ptr(), null(), 0, &mut found) == SUCCESS;
                    let value = found.as_ref().filter(|value| got && value.kind == PMIX_BYTE_OBJECT)?;
                    let address = copy(value.bytes, value.size);
                    libc::free(value.bytes.cast_mut().cast());
                    libc::free(found.cast());
                    address
                }
            }
        }
    }
}
