//! Choosing between the MTL and the BTL, and the lists of components that make Open MPI follow that choice.

use super::arguments::Matching;
use super::mpirun::{given, inherited};
use crate::base::error::tell_user;
use crate::ompi::site::admits;
use std::ffi::OsString;

/// The component that carries a job's messages.
#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Carrier {
    Mtl,
    Btl,
}

impl Carrier {
    /// The one that our own flags ask for, if any.
    pub fn asked(Matching { btl, tagged, .. }: &Matching) -> Option<Self> {
        btl.then_some(Self::Btl).or(tagged.then_some(Self::Mtl))
    }

    /// The MTL, unless mpirun's options or the user's variables show that ob1 is meant.
    pub fn fitting(options: &[OsString], inherited: impl Fn(&str) -> Option<String>) -> Self {
        let list = |framework| given(options, framework).or_else(|| inherited(framework)).unwrap_or_default();
        let is_left_out = |framework| given(options, framework).is_some_and(|list| !admits(&list, "ferrule"));
        // Open MPI has fault tolerance only under ob1.
        let tolerates_faults = options.iter().any(|word| word.as_encoded_bytes().starts_with(b"--with-ft"))
            || ["1", "true", "yes"].contains(&&*list("mpi_ft_enable").to_ascii_lowercase());
        let is_for_ob1 = !admits(&list("pml"), "cm")
            || (list("mtl").starts_with('^') && !admits(&list("mtl"), "ferrule"))
            || is_left_out("mtl")
            || is_left_out("btl")
            || tolerates_faults;
        if is_for_ob1 && admits(&list("pml"), "ob1") { Self::Btl } else { Self::Mtl }
    }

    /// The frameworks to choose for, with their components.
    pub fn lists(self) -> &'static [(&'static str, &'static str)] {
        // UCX would take messages and windows wherever it is installed, and vader or sm would take windows on one host.
        match self {
            Self::Mtl => &[("pml", "cm"), ("mtl", "ferrule"), ("btl", "self,ferrule"), ("osc", "^ucx")],
            Self::Btl => &[("pml", "ob1"), ("btl", "self,ferrule,tcp"), ("osc", "^ucx")],
        }
    }

    /// The flags for the frameworks that the user has left open. mpirun refuses a parameter that is given twice.
    pub fn flags(self, words: &[OsString]) -> Vec<OsString> {
        let mut flags = Vec::new();
        for &(framework, ours) in self.lists() {
            let needed = if framework == "pml" { ours } else { "ferrule" };
            // A list in the environment counts unless it is meant for another transport.
            let list = match (framework, inherited(framework)) {
                ("btl", Some(list)) if admits(&list, needed) => {
                    Vec::from_iter(ours.split(',').filter(|name| admits(&list, name))).join(",")
                }
                ("osc", Some(list)) if admits(&list, needed) || admits(&list, "rdma") => list,
                _ => ours.into(),
            };
            // Under the MTL no message passes through a BTL.
            let is_optional = framework == "osc" || (framework == "btl" && self == Self::Mtl);
            match given(words, framework) {
                Some(list) if !is_optional && !admits(&list, needed) => tell_user(format_args!(
                    "`--mca {framework} {list}` leaves out {needed}, which ferrule needs; drop it"
                )),
                Some(list) => {
                    // The MTL gives way to a list of BTLs, such as ours, unless it is named or has a priority.
                    let priority = "mtl_ferrule_priority";
                    if framework == "mtl" && list != ours && given(words, priority).or(inherited(priority)).is_none() {
                        flags.extend(["--mca", priority, "100"].map(OsString::from));
                    }
                }
                None => flags.extend(["--mca", framework, &list].map(OsString::from)),
            }
        }
        flags
    }
}

#[cfg(test)]
mod tests {
    use super::Carrier::{self, Btl, Mtl};
    use std::ffi::OsString;

    #[test]
    fn the_mtl_gives_way_only_to_a_wish_for_ob1() {
        for (options, variable, expected) in [
            ("-n 2", "", Mtl),
            ("--mca pml ^ucx --mca mtl ^ofi --mca btl ^openib", "", Mtl),
            ("--mca btl self,ferrule", "", Mtl),
            ("--mca pml cm --mca btl self", "pml=ob1", Mtl),
            ("", "pml=ucx", Mtl),
            ("", "mtl=psm2", Mtl),
            ("", "btl=openib,self", Mtl),
            ("--mca pml ob1", "pml=cm", Btl),
            ("-x OMPI_MCA_pml=^cm", "", Btl),
            ("--mca mtl psm2", "", Btl),
            ("--mca btl self,tcp", "", Btl),
            ("--with-ft ulfm", "", Btl),
            ("", "mpi_ft_enable=True", Btl),
            ("", "pml=ob1", Btl),
            ("", "mtl=^ferrule", Btl),
        ] {
            let words = Vec::from_iter(options.split(' ').map(OsString::from));
            let inherited = |name: &str| Some(variable.strip_prefix(name)?.strip_prefix('=')?.into());
            assert_eq!(Carrier::fitting(&words, inherited), expected, "{options} {variable}");
        }
    }
}
