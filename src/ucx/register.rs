//! Offering the components to a libuct.

use std::sync::Mutex;

use super::abi::library::Library;
use super::abi::libuct::Libuct;
use super::abi::release::RELEASES;
use super::am::Am;
use super::base::component;
use super::passive::Passive;
use super::plugin::Plugin;
use super::zcopy::Zcopy;
use crate::settings::Settings;
use crate::sync::lock;

/// Offers the transport to a libuct, once. Returns whether it is there.
pub fn register(library: Library) -> bool {
    static SEEN: Mutex<Vec<(Library, bool)>> = Mutex::new(Vec::new());
    let mut seen = lock(&SEEN);
    if let Some(&(_, registered)) = seen.iter().find(|(other, _)| *other == library) {
        library.libucp();
        return registered;
    }
    let outcome = register_in(library);
    // Nobody who has turned the plugin off needs to hear this.
    if let Err(found) = &outcome
        && crate::rank::speaks_for_job()
        && Settings::read().map_or(true, |settings| settings.enable)
    {
        let (first, last) = (RELEASES[0].minor, RELEASES[RELEASES.len() - 1].minor);
        crate::boundary::say(&format_args!(
            "staying out of {found}: it supports UCX 1.{first} to 1.{last}"
        ));
    }
    seen.push((library, outcome.is_ok()));
    outcome.is_ok()
}

fn register_in(library: Library) -> Result<(), String> {
    let libuct = Libuct::resolve(library)?;
    // Another copy of the plugin may have come first.
    if library.component(libuct.release, b"xpshm_copy\0").is_none() {
        let plugin = Plugin::new(libuct);
        // A wrong name is reported with the other settings, when UCX reads them.
        let name =
            Settings::from_lookup(|setting| setting.in_env().filter(|_| setting.name == "NAME"))
                .unwrap_or_default()
                .name;
        component::register::<Am, Passive>(plugin, &name);
        component::register::<Zcopy<false>, Passive>(plugin, &name);
        component::register::<Zcopy<true>, Passive>(plugin, &name);
        component::register::<Passive, Passive>(plugin, &name);
    }
    Ok(())
}
