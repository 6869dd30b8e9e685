import java.net.URL;
import java.net.URLClassLoader;
import java.nio.file.Files;
import java.nio.file.Path;
import kotlin.Metadata;
import kotlin.metadata.Attributes;
import kotlin.metadata.Visibility;
import kotlin.metadata.jvm.KotlinClassMetadata;
import org.objectweb.asm.ClassReader;
import org.objectweb.asm.ClassWriter;
import org.objectweb.asm.tree.ClassNode;

/**
 * Takes from the internal classes in a folder what only a compiler reads: Kotlin's metadata and generic signatures.
 * The JVM sees those classes as public, so ProGuard cannot tell them apart, and its own rewriting of metadata is lossy.
 */
class StripInternals {
    public static void main(String[] arguments) throws Exception {
        Path folder = Path.of(arguments[0]);
        try (var loader = new URLClassLoader(new URL[] {folder.toUri().toURL()}); var files = Files.walk(folder)) {
            for (Path file : files.filter(each -> each.toString().endsWith(".class")).toList()) {
                var node = new ClassNode();
                new ClassReader(Files.readAllBytes(file)).accept(node, 0);
                if (isPublic(loader.loadClass(node.name.replace('/', '.')))) continue;
                node.visibleAnnotations = null;
                node.signature = null;
                node.fields.forEach(field -> field.signature = null);
                node.methods.forEach(method -> method.signature = null);
                var writer = new ClassWriter(0);
                node.accept(writer);
                Files.write(file, writer.toByteArray());
            }
        }
    }

    private static boolean isPublic(Class<?> type) {
        Metadata metadata = type.getAnnotation(Metadata.class);
        return metadata != null
            && KotlinClassMetadata.readLenient(metadata) instanceof KotlinClassMetadata.Class declared
            && Attributes.getVisibility(declared.getKmClass()) == Visibility.PUBLIC
            && (type.getDeclaringClass() == null || isPublic(type.getDeclaringClass()));
    }
}
