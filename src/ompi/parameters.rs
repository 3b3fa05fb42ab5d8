//! The settings as MCA parameters. All are registered as strings, so that ferrule's own parser reads them.
//!
//! There is one engine, so each setting holds for both components, under either name.

use super::Family;
use super::host::Host;
use super::layout::{INFO_LEVEL_1, SUCCESS, VARIABLE_SCOPE_READONLY, VARIABLE_STRING};
use super::site::{Files, Site, without_comment};
use super::{openib, tcp};
use crate::base::error::{Result, Status};
use crate::base::settings::{KEYS, Key, Settings, variable};
use crate::base::warning::warn_once_on_this_host;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

impl Family {
    pub const fn name(self) -> &'static str {
        ["btl", "mtl"][self as usize]
    }

    fn parameter(self, key: Key) -> CString {
        CString::new(format!("{}_ferrule_{}", self.name(), key.setting().name)).expect("no NUL")
    }
}

/// Open MPI keeps each parameter's current text here.
static VALUES: [[AtomicPtr<c_char>; KEYS.len()]; 2] = [const { [const { AtomicPtr::new(null_mut()) }; KEYS.len()] }; 2];

pub fn register(host: &Host, family: Family) -> Result<()> {
    for key in KEYS.into_iter().filter(|&key| look_up(host, &family.parameter(key)).is_none()) {
        let (setting, project) = (key.setting(), ["opal", "ompi"][family as usize]);
        let help = format!("{} ({})", setting.help, setting.kind.allowed());
        let texts = [project, family.name(), "ferrule", setting.name, &help, setting.default];
        let texts = texts.map(|text| CString::new(text).expect("no NUL"));
        let [project, framework, component, name, help, default] = texts.each_ref().map(|text| text.as_ptr());
        let value = &VALUES[family as usize][key as usize];
        value.store(default.cast_mut(), Relaxed);
        // SAFETY: Open MPI copies all the texts, and replaces the value with its own copy.
        let index = unsafe {
            let (kind, level, scope) = (VARIABLE_STRING, INFO_LEVEL_1, VARIABLE_SCOPE_READONLY);
            (host.register_variable)(
                project,
                framework,
                component,
                name,
                help,
                kind,
                null(),
                0,
                0,
                level,
                scope,
                value.as_ptr(),
            )
        };
        if index < 0 {
            return Err(
                Status::System.because(format!("Open MPI refused the parameter {} (error {index})", setting.name))
            );
        }
    }
    Ok(())
}

/// What the user has set, under the MTL's name, the BTL's, a variable's or openib's. The first wins.
pub fn read(host: &Host) -> Result<Settings> {
    let site = Site::read(&Files::find(|name| text_of(host, &CString::new(name).ok()?)));
    // Open MPI drops a name that nobody has registered without a word.
    let mut settings = site.own_settings()?;
    for family in [Family::Btl, Family::Mtl] {
        // The other component may not be loaded.
        register(host, family)?;
        for (key, name) in KEYS.map(|key| (key, family.parameter(key))) {
            if let Some(text) = text_of(host, &name).filter(|_| is_set(host, family, key)) {
                settings.set(key, &name.to_string_lossy(), without_comment(&text))?;
            }
        }
    }
    let mut settings = settings.or_variables(variable)?;
    let tcp_warnings = tcp::fill(&mut settings, &site, tcp::has_tcp_btl(host))?;
    for warning in openib::fill(&mut settings, &site)?.into_iter().chain(tcp_warnings) {
        warn_once_on_this_host(&warning, &warning);
    }
    Ok(settings)
}

/// Whether the user has set this setting under this component's own name.
pub fn is_set(host: &Host, family: Family, key: Key) -> bool {
    look_up(host, &family.parameter(key)).is_some_and(|(_, is_set)| is_set)
}

/// Where a registered parameter's value lies, and whether anybody has set it.
fn look_up(host: &Host, name: &CStr) -> Option<(*const c_void, bool)> {
    const FROM_DEFAULT: c_int = 0;
    let (mut index, mut value, mut source) = (0, null::<c_void>(), FROM_DEFAULT);
    // SAFETY: the outputs are ours, and the one that is not wanted may be NULL.
    let is_found = unsafe {
        (host.find_variable)(name.as_ptr(), &mut index) == SUCCESS
            && (host.variable_source)(index, (&raw mut value).cast(), &mut source, null_mut()) == SUCCESS
    };
    (is_found && !value.is_null()).then_some((value, source != FROM_DEFAULT))
}

/// The parameter must be a string.
pub fn text_of(host: &Host, name: &CStr) -> Option<String> {
    // SAFETY: the text is Open MPI's, and lasts while the parameter is registered.
    unsafe {
        let text = *look_up(host, name)?.0.cast::<*const c_char>();
        (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy().into())
    }
}
