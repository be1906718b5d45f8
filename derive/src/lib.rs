//! The derive macro of `plancast::Schema`. Use it through `plancast`, which documents it.

mod input;

use input::{ByHand, Definition, Field, Sharing, Variant, mentions};
use proc_macro2::TokenStream;
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::{
    DeriveInput, GenericArgument, Generics, Ident, Member, Path, PathArguments, PathSegment, Type,
    parse_macro_input, parse_quote,
};

/// Implements the trait `Schema`, whose page lists the attributes.
#[proc_macro_derive(Schema, attributes(schema))]
pub fn derive_schema(tokens: proc_macro::TokenStream) -> proc_macro::TokenStream {
    let input = parse_macro_input!(tokens as DeriveInput);
    Definition::parse(&input)
        .map(|definition| expand(&input, &definition))
        .unwrap_or_else(syn::Error::into_compile_error)
        .into()
}

fn expand(input: &DeriveInput, definition: &Definition) -> TokenStream {
    let Definition { library, name, .. } = definition;
    let ident = &input.ident;
    let generics = bounded_generics(&input.generics, definition);
    let (parameters, arguments, bounds) = generics.split_for_impl();
    let bounds = bounds
        .map(|clause| clause.predicates.iter())
        .into_iter()
        .flatten();
    let bounds = quote!(#(#bounds,)*);

    let (described, describing_trait, archiving_trait) = match &definition.remote {
        Some(remote) => (
            quote!(#remote),
            quote!(DescribeWith<#remote>),
            quote!(with::ArchiveWith<#remote>),
        ),
        None => (quote!(Self), quote!(Describe), quote!(Archive)),
    };

    let yes = quote!({ __schema::ShareChecks::yes() });
    let archived = quote!(<Self as __rkyv::#archiving_trait>::Archived);
    let sharing = match &definition.sharing {
        Sharing::Never => quote!(__schema::ShareChecks::NO),
        Sharing::Vouched(span) => quote_spanned!(*span=> unsafe #yes),
        Sharing::IfDerived => quote!({
            if <__schema::VerifyProbe<#archived>>::HAS_VERIFY {
                __schema::ShareChecks::NO
            } else {
                unsafe #yes
            }
        }),
    };
    let sharing_type = match &definition.remote {
        Some(remote) => quote!(__schema::ShareChecks<Self, #remote>),
        None => quote!(__schema::ShareChecks<Self>),
    };
    let is_derived = require_derived_archive(definition, &archiving_trait);

    // `cargo check` evaluates a free constant, but a generic one waits until the type is used.
    let fields_aligned = definition.fields().map(|field| {
        let (ty, wrapper) = (&field.ty, field.archiver());
        assert_aligned(
            quote!(<#wrapper as __rkyv::with::ArchiveWith<#ty>>::Archived),
            ty,
        )
    });
    let self_aligned = assert_aligned(
        quote!(<#ident #arguments as __rkyv::#archiving_trait>::Archived),
        ident,
    );
    let aligned = fields_aligned.chain([self_aligned]);
    let (aligned_now, aligned_on_use) = if input.generics.params.is_empty() {
        (quote!(#(const _: () = #aligned;)*), quote!())
    } else {
        (quote!(), quote!(#(const { #aligned };)*))
    };

    let constants = input
        .generics
        .const_params()
        .map(|parameter| &parameter.ident);
    let variants = definition.variants.iter().map(describe_variant);
    let measure = measure(definition);

    // A struct that is archived `as` another has its fields in that one's order.
    let structs = definition.variants.iter().filter(|it| it.ident.is_none());
    let members = structs.flat_map(|it| &it.fields).map(|field| &field.member);

    // A stand-in for a remote type is never a value itself.
    let max_depth = definition.max_depth.iter();
    let schema = definition.remote.is_none().then(|| {
        quote! {
            #[automatically_derived]
            impl #parameters #library::Schema for #ident #arguments
            where #bounds Self: __schema::Archivable
            {
                const NAME: &'static str = #name;
                #(const MAX_DEPTH: usize = #max_depth;)*
            }
        }
    });

    quote! {
        const _: () = {
            use #library::{rkyv as __rkyv, schema as __schema};
            #[allow(unused_imports)]
            use __schema::{NoVerify as _, Undescribed as _};

            #aligned_now
            #schema

            #[automatically_derived]
            impl #parameters __schema::#describing_trait for #ident #arguments
            where #bounds
            {
                const SHARE_CHECKS: #sharing_type = #sharing;

                fn describe(__description: &mut __schema::Description) {
                    #aligned_on_use
                    #is_derived
                    __description.word(#name);
                    #(__description.word(#constants);)*
                    #(#variants)*
                    #(__description.word(::core::mem::offset_of!(#archived, #members));)*
                }

                #[inline]
                fn measure(
                    __value: &#described,
                    __depth: &mut __schema::Depth,
                ) -> ::core::result::Result<(), __schema::TooDeep> {
                    #measure
                }
            }
        };
    }
}

/// Bounds each generic field, as rkyv does. The bound of a recursive field would be a cycle, so there
/// its type parameters are bounded instead.
///
/// Together they imply the type's `Archive`. As a bound itself, that would hide its associated types.
fn bounded_generics(generics: &Generics, definition: &Definition) -> Generics {
    let mut bounded = generics.clone();
    let bounds = &mut bounded.make_where_clause().predicates;
    bounds.extend(definition.archive_bounds.iter().cloned());

    for field in definition.fields() {
        let Field { ty, wrapper, .. } = field;
        let (archiver, describer) = (field.archiver(), field.describer());
        let mut parameters = generics
            .type_params()
            .map(|parameter| &parameter.ident)
            .filter(|parameter| mentions(quote!(#ty #archiver #describer), &parameter.to_string()));

        if field.omits_bounds {
            for parameter in parameters {
                bounds.push(parse_quote!(#parameter: __schema::Describe));
            }
        } else if parameters.next().is_none() {
            // Without a bound, a fault is reported at the field and not where the type is used.
        } else if wrapper.is_none() && field.by_hand.is_none() {
            bounds.push(parse_quote!(#ty: __schema::Describe));
        } else {
            bounds.push(match wrapper {
                Some(wrapper) => parse_quote!(#wrapper: __rkyv::with::ArchiveWith<#ty>),
                None => parse_quote!(#ty: __rkyv::Archive),
            });
            bounds.push(parse_quote!(#describer: __schema::DescribeWith<#ty>));
        }
    }
    bounded
}

/// A statement that compiles only if the type's resolver is the very one that rkyv's derive makes. One
/// derive cannot see another, and the fields say nothing of an `Archive` that is written by hand.
fn require_derived_archive(definition: &Definition, archiving_trait: &TokenStream) -> TokenStream {
    let resolver = &definition.resolver;
    let arms = definition.variants.iter().map(|variant| {
        let ident = variant.ident.iter();
        let members = variant.fields.iter().map(|field| &field.member);
        let bindings = Vec::from_iter((0..variant.fields.len()).map(binding));
        let types = variant.fields.iter().map(|field| {
            let (ty, archiver) = (&field.ty, field.archiver());
            quote!(<#archiver as __rkyv::with::ArchiveWith<#ty>>::Resolver)
        });
        quote! {
            #resolver #(::#ident)* { #(#members: #bindings),* } => { #(let _: &#types = #bindings;)* }
        }
    });
    quote! {
        let _ = |__resolver: &<Self as __rkyv::#archiving_trait>::Resolver| match __resolver {
            #(#arms)*
        };
    }
}

/// What a pattern calls the field with this index.
fn binding(index: usize) -> Ident {
    format_ident!("__field{index}")
}

fn assert_aligned(archived: TokenStream, culprit: &impl Spanned) -> TokenStream {
    quote_spanned!(culprit.span()=> __schema::assert_aligned::<#archived>())
}

fn describe_variant(variant: &Variant) -> TokenStream {
    // Names are marked with characters that no name has, so a variant is never taken for a field.
    let name = variant
        .ident
        .iter()
        .map(|ident| format!("|{}", ident.unraw()));
    let discriminant = variant.discriminant.iter();
    let fields = variant.fields.iter().map(describe_field);
    quote! {
        #(__description.word(#name);)*
        #(__description.word((#discriminant) as i128);)*
        #(#fields)*
    }
}

fn describe_field(field: &Field) -> TokenStream {
    let name = match &field.member {
        Member::Named(ident) => format!(".{}", ident.unraw()),
        Member::Unnamed(index) => format!(".{}", index.index),
    };
    let foreign_name = match &field.by_hand {
        Some(ByHand::Name(name)) => {
            let inner = types_in(&field.ty);
            quote! {
                __description.word(#name);
                #(<__schema::DescribeProbe<#inner>>::add_to(__description);)*
            }
        }
        _ => quote!(),
    };
    let niches = field.niches.iter().map(|niching| match niching {
        Some(niching) => quote!(#niching),
        None => quote!(__rkyv::with::DefaultNiche),
    });

    let (ty, archiver, describer) = (&field.ty, field.archiver(), field.describer());
    let part = quote_spanned!(ty.span()=> part_as::<#archiver, #describer, #ty>());
    quote! {
        __description.word(#name);
        #foreign_name
        #(__description.type_name::<#niches>();)*
        __description.#part;
    }
}

/// `ty` and every type that is spelt inside it.
fn types_in(ty: &Type) -> Vec<&Type> {
    let inner: Vec<&Type> = match ty {
        Type::Array(array) => vec![&array.elem],
        Type::Slice(slice) => vec![&slice.elem],
        Type::Reference(reference) => vec![&reference.elem],
        Type::Group(group) => vec![&group.elem],
        Type::Paren(paren) => vec![&paren.elem],
        Type::Tuple(tuple) => tuple.elems.iter().collect(),
        Type::Path(named) => named
            .path
            .segments
            .iter()
            .flat_map(type_arguments)
            .collect(),
        _ => Vec::new(),
    };
    let inner = inner.into_iter().flat_map(types_in);
    std::iter::once(ty).chain(inner).collect()
}

fn type_arguments(segment: &PathSegment) -> Vec<&Type> {
    let PathArguments::AngleBracketed(arguments) = &segment.arguments else {
        return Vec::new();
    };
    // A constant's name parses as a type, and only its capitals tell it from one.
    let is_constant = |ty: &Type| match ty {
        Type::Path(named) => named
            .path
            .segments
            .last()
            .is_some_and(|last| !last.ident.to_string().contains(char::is_lowercase)),
        _ => false,
    };
    let types = arguments.args.iter().filter_map(|argument| match argument {
        GenericArgument::Type(ty) if !is_constant(ty) => Some(ty),
        _ => None,
    });
    types.collect()
}

/// The body of `measure`, which visits the fields that the value has.
fn measure(definition: &Definition) -> TokenStream {
    let owner = match &definition.remote {
        Some(remote) => without_arguments(remote).into_token_stream(),
        None => quote!(Self),
    };

    let listed = definition
        .variants
        .iter()
        .filter(|variant| !variant.is_other);
    let arms = listed.map(|variant| {
        let mut bindings = Vec::new();
        let mut visits = Vec::new();
        for (index, field) in variant.fields.iter().enumerate() {
            let (member, binding) = (&field.member, binding(index));
            let value = if let Some(getter) = &field.getter {
                quote!(::core::borrow::Borrow::borrow(&#getter(__value)))
            } else {
                bindings.push(quote!(#member: #binding));
                quote!(#binding)
            };

            let (ty, archiver, describer) = (&field.ty, field.archiver(), field.describer());
            let visit = quote_spanned!(ty.span()=> visit_as::<#archiver, #describer, #ty>);
            visits.push(quote!(__depth.#visit(#value)?;));
        }

        let ident = variant.ident.iter();
        quote!(#owner #(::#ident)* { #(#bindings,)* .. } => { #(#visits)* })
    });

    let slots = definition.fields().map(|field| {
        let (ty, archiver) = (&field.ty, field.archiver());
        quote!(__schema::Depth::field_bytes::<#archiver, #ty>())
    });
    quote! {
        __depth.spend(const { 0 #(+ #slots)* });
        match __value {
            #(#arms)*
            #[allow(unreachable_patterns)]
            _ => {}
        }
        ::core::result::Result::Ok(())
    }
}

/// A path as a pattern spells it.
fn without_arguments(path: &Path) -> Path {
    let mut path = path.clone();
    for segment in &mut path.segments {
        segment.arguments = PathArguments::None;
    }
    path
}

impl Field {
    /// The `ArchiveWith` that archives the field.
    fn archiver(&self) -> TokenStream {
        match &self.wrapper {
            Some(wrapper) => quote!(#wrapper),
            None => quote_spanned!(self.ty.span()=> __rkyv::with::Identity),
        }
    }

    /// The `DescribeWith` that describes the field.
    fn describer(&self) -> TokenStream {
        match &self.by_hand {
            Some(ByHand::With(describer)) => quote!(#describer),
            Some(ByHand::Name(_)) => {
                let archiver = self.archiver();
                quote!(__schema::Foreign<#archiver>)
            }
            None => self.archiver(),
        }
    }
}
