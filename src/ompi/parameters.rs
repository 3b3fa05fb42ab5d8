//! The settings as MCA parameters. All are registered as strings, so that ferrule's own parser reads them.

use super::host::Host;
use super::layout::{Component, INFO_LEVEL_1, VARIABLE_SCOPE_READONLY, VARIABLE_STRING};
use crate::base::error::{Result, Status};
use crate::base::settings::{KEYS, Key, Settings};
use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicI32, AtomicPtr, Ordering::Relaxed};

/// Open MPI keeps each parameter's current text here.
static VALUES: [AtomicPtr<c_char>; KEYS.len()] = [const { AtomicPtr::new(null_mut()) }; KEYS.len()];
static INDICES: [AtomicI32; KEYS.len()] = [const { AtomicI32::new(-1) }; KEYS.len()];

pub fn register(host: &Host, component: *const Component) -> Result<()> {
    for key in KEYS {
        let setting = key.setting();
        let help = format!("{} ({})", setting.help, setting.kind.allowed());
        let [name, help, default] =
            [setting.name, &help, setting.default].map(|text| CString::new(text).expect("no NUL"));
        let value = &VALUES[key as usize];
        value.store(default.as_ptr().cast_mut(), Relaxed);
        // SAFETY: Open MPI copies all three texts, and replaces the value with its own copy.
        let index = unsafe {
            let (kind, level, scope) = (VARIABLE_STRING, INFO_LEVEL_1, VARIABLE_SCOPE_READONLY);
            (host.register_variable)(
                component,
                name.as_ptr(),
                help.as_ptr(),
                kind,
                null(),
                0,
                0,
                level,
                scope,
                value.as_ptr(),
            )
        };
        INDICES[key as usize].store(index, Relaxed);
        if index < 0 {
            return Err(
                Status::System.because(format!("Open MPI refused the parameter {} (error {index})", setting.name))
            );
        }
    }
    Ok(())
}

/// The parameters that the user has set.
pub fn read(host: &Host) -> Result<Settings> {
    let mut settings = Settings::default();
    for key in KEYS.into_iter().filter(|&key| was_set(host, key)) {
        let value = VALUES[key as usize].load(Relaxed);
        if !value.is_null() {
            // SAFETY: the text is Open MPI's, and lasts while the component is open.
            let text = unsafe { CStr::from_ptr(value) }.to_string_lossy();
            settings.set(key, &format!("btl_ferrule_{}", key.setting().name), &text)?;
        }
    }
    Ok(settings)
}

fn was_set(host: &Host, key: Key) -> bool {
    const FROM_DEFAULT: c_int = 0;
    let mut source = FROM_DEFAULT;
    // SAFETY: the outputs that are not wanted may be NULL.
    unsafe { (host.variable_source)(INDICES[key as usize].load(Relaxed), null_mut(), &mut source, null_mut()) };
    source != FROM_DEFAULT
}
