//! The version of the header, and that of the running library.

/// The first part of this header's version.
pub const FERRULE_VERSION_MAJOR: u32 = 0;
/// The second part.
pub const FERRULE_VERSION_MINOR: u32 = 1;
/// The third part.
pub const FERRULE_VERSION_PATCH: u32 = 0;
/// This header's version as one number, which grows with each release. 1.2.3 is 1002003.
pub const FERRULE_VERSION: u32 = FERRULE_VERSION_MAJOR * 1000000 + FERRULE_VERSION_MINOR * 1000 + FERRULE_VERSION_PATCH;

/// `FERRULE_VERSION` of the running library. A library has every call of a header that is not newer.
///
/// Ownership: nothing changes hands. Threads: any. Errors: none.
#[unsafe(no_mangle)]
pub extern "C" fn ferrule_version() -> u32 {
    FERRULE_VERSION
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_constants_are_the_crates_version() {
        let text = format!("{FERRULE_VERSION_MAJOR}.{FERRULE_VERSION_MINOR}.{FERRULE_VERSION_PATCH}");
        assert_eq!(text, env!("CARGO_PKG_VERSION"));
    }
}
