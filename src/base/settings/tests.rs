//! Settings as people type them, and the reference page.

use super::*;
use proptest::prelude::*;

fn error(text: &str) -> String {
    Settings::parse(text).and_then(|settings| settings.or_variables(|_| None)).unwrap_err().to_string()
}

#[test]
fn sizes_and_switches_are_read_as_typed() {
    for text in ["65536", "64k", " 64K ", "64 KiB", "64kb", "0x10000", "\"64k\"", "65536B", "64k\r"] {
        let settings = Settings::parse(&format!("Eager-Limit = {text}")).unwrap();
        assert_eq!(settings.get(Key::EagerLimit), 65536, "{text}");
    }
    let settings = Settings::parse("threads=YES single_copy_min = 2 M single_copy=Off;\n verbose=true,").unwrap();
    let keys = [Key::Threads, Key::SingleCopyMin, Key::SingleCopy, Key::Verbose];
    assert_eq!(keys.map(|key| settings.get(key)), [1, 2 << 20, 0, 1]);
}

#[test]
fn texts_keep_their_commas_and_choices_ignore_case() {
    let settings =
        Settings::parse("receive_queues=P,128, 64:S,2k,8, atomic_domain = CPU,registration_cache=no").unwrap();
    assert_eq!(settings.text(Key::ReceiveQueues), "P,128, 64:S,2k,8");
    assert_eq!([Key::AtomicDomain, Key::RegistrationCache].map(|key| settings.choice(key)), ["cpu", "off"]);
    assert_eq!(error("atomic_domain=nic"), "atomic_domain is \"nic\", but must be one of auto, cpu, adapter");
}

#[test]
fn errors_name_the_setting_the_value_and_what_is_allowed() {
    assert_eq!(error("eager_limit=1m"), "eager_limit is \"1m\", but must be a size from 256 to 65664 bytes");
    assert_eq!(error("threads=perhaps"), "threads is \"perhaps\", but must be on or off");
    assert_eq!(error("threads"), "\"threads\" is not name=value");
    assert_eq!(error("eager_limit=2k,max_send_size=1k"), "eager_limit must not be larger than max_send_size");
    assert_eq!(error("Eagre_limit=1"), "there is no setting \"Eagre_limit\"; did you mean eager_limit?");
    assert_eq!(error("xyzzy=1"), "there is no setting \"xyzzy\"; `man ferrule-settings` lists them");
    assert!(error("single_copy_min=99999999999999999g").contains("must be a size"));
}

#[test]
fn variables_fill_only_what_was_not_chosen() {
    let lookup = |name: &str| match name {
        "FERRULE_VERBOSE" | "FERRULE_LINGER_MS" => Some("2".to_owned()),
        "FERRULE_THREADS" => Some(String::new()),
        _ => None,
    };
    let settings = Settings::parse("verbose=1").unwrap().or_variables(lookup).unwrap();
    assert_eq!([Key::Verbose, Key::LingerMs, Key::Threads].map(|key| settings.get(key)), [1, 2, 0]);
}

#[test]
fn the_unchosen_fragment_size_gives_way() {
    assert_eq!(Settings::parse("max_send_size=1k").unwrap().get(Key::EagerLimit), 1024);
    assert_eq!(Settings::parse("eager_limit=65664").unwrap().get(Key::MaxSendSize), 65664);
}

#[test]
fn the_reference_page_holds_the_table() {
    let page = include_str!("../../../docs/settings.md");
    assert!(page.contains(&reference_table()), "docs/settings.md is stale: run `make docs`");
}

proptest! {
    #![proptest_config(crate::base::seeded(2000))]

    #[test]
    fn any_text_is_refused_or_gives_allowed_values(
        text in "((eager_limit|verbose|threads|[a-z]{0,3}) ?=? ?([0-9]{0,21} ?[kKmg]?|on|\\PC{0,3})[,; \u{a0}]?){0,3}",
    ) {
        match Settings::parse(&text) {
            Ok(settings) => for key in KEYS {
                let text = if let Kind::Choice(_) = key.setting().kind { settings.choice(key).into() } else { settings.value(key).to_string() };
                prop_assert_eq!(key.setting().kind.parse(&text), Some(settings.value(key)));
            },
            Err(error) => prop_assert_eq!(error.status(), Status::Setting),
        }
    }
}
