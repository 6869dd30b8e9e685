# Makes the JAR from the compiled classes, at about half their size. The rules for apps are in src/main/resources.

# StripInternals has left Kotlin's metadata on the public classes alone. Callers need it exactly as it is.
-keep @kotlin.Metadata class dev.shrinkship.** { public *; }
-keepattributes Signature,InnerClasses,RuntimeVisibleAnnotations
-keep class kotlin.Metadata { *; }
-dontprocesskotlinmetadata

# Only these may name a runtime's classes, so nothing of them is inlined elsewhere. The app's rules know them by name.
-keep class dev.shrinkship.runtimes.OnnxEngine*, dev.shrinkship.runtimes.ExecuTorchEngine* { <methods>; }

-optimizationpasses 3
-allowaccessmodification
# Each class that names another spells out its package, so one short package makes a smaller JAR.
-repackageclasses dev.shrinkship
# On a file system that ignores case, a.class and A.class would be one file.
-dontusemixedcaseclassnames
-dontwarn org.jetbrains.annotations.**
-dontnote
