<?xml version="1.0" encoding="UTF-8"?>
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>

  <groupId>dev.shrinkship</groupId>
  <artifactId>shrinkship-android</artifactId>
  <version>0.1.0</version>
  <name>Shrinkship for Android</name>
  <description>Downloads, verifies, tries and runs Shrinkship models on Android API 24 and up.</description>

  <properties>
    <project.build.sourceEncoding>UTF-8</project.build.sourceEncoding>
    <project.build.outputTimestamp>2026-01-01T00:00:00Z</project.build.outputTimestamp>
    <out>${project.basedir}/target</out>
    <repository>${project.basedir}/../..</repository>
    <!-- Java is only read by the Kotlin compiler, or is a test. -->
    <maven.main.skip>true</maven.main.skip>
    <maven.compiler.release>17</maven.compiler.release>
    <!-- The level, and the library, that an app has to have. The compiler is newer. -->
    <kotlin.compiler.languageVersion>2.0</kotlin.compiler.languageVersion>
    <kotlin.compiler.apiVersion>2.0</kotlin.compiler.apiVersion>
    <kotlin.library>2.0.21</kotlin.library>
    <proguard.version>7.7.0</proguard.version>
    <executorch.declarations>${project.basedir}/src/declarations/java</executorch.declarations>
  </properties>

  <dependencies>
    <dependency>
      <groupId>org.jetbrains.kotlin</groupId>
      <artifactId>kotlin-stdlib</artifactId>
      <version>${kotlin.library}</version>
    </dependency>
    <!-- Android's own classes, org.json among them. -->
    <dependency>
      <groupId>org.robolectric</groupId>
      <artifactId>android-all</artifactId>
      <version>14-robolectric-10818077</version>
      <scope>provided</scope>
    </dependency>
    <dependency>
      <groupId>com.microsoft.onnxruntime</groupId>
      <artifactId>onnxruntime</artifactId>
      <version>1.29.0</version>
      <scope>test</scope>
    </dependency>
    <dependency>
      <groupId>org.jetbrains.kotlin</groupId>
      <artifactId>kotlin-test-junit5</artifactId>
      <version>${kotlin.library}</version>
      <scope>test</scope>
    </dependency>
    <dependency>
      <groupId>org.junit.jupiter</groupId>
      <artifactId>junit-jupiter</artifactId>
      <version>5.10.1</version>
      <scope>test</scope>
    </dependency>
    <dependency>
      <groupId>com.guardsquare</groupId>
      <artifactId>proguard-base</artifactId>
      <version>${proguard.version}</version>
      <scope>test</scope>
      <exclusions>
        <exclusion>
          <groupId>org.json</groupId>
          <artifactId>json</artifactId>
        </exclusion>
      </exclusions>
    </dependency>
  </dependencies>

  <build>
    <directory>${out}</directory>
    <sourceDirectory>src/main/kotlin</sourceDirectory>
    <plugins>
      <!-- Maven puts no AAR on a class path. So the classes of each are lent to the compiler, and taken back after it. -->
      <plugin>
        <artifactId>maven-dependency-plugin</artifactId>
        <version>3.8.1</version>
        <executions>
          <execution>
            <id>onnxruntime</id>
            <phase>generate-resources</phase>
            <goals><goal>copy</goal></goals>
            <configuration>
              <artifactItems>
                <artifactItem>
                  <groupId>com.microsoft.onnxruntime</groupId>
                  <artifactId>onnxruntime-android</artifactId>
                  <version>1.32.0</version>
                  <type>aar</type>
                </artifactItem>
              </artifactItems>
              <outputDirectory>${out}/runtimes</outputDirectory>
            </configuration>
          </execution>
        </executions>
      </plugin>
      <plugin>
        <artifactId>maven-antrun-plugin</artifactId>
        <version>3.1.0</version>
        <executions>
          <execution>
            <id>lend-runtimes</id>
            <phase>process-resources</phase>
            <goals><goal>run</goal></goals>
            <configuration>
              <target>
                <delete dir="${project.build.outputDirectory}/dev"/>
                <delete dir="${project.build.testOutputDirectory}"/>
                <unzip dest="${out}/runtimes/onnxruntime">
                  <fileset dir="${out}/runtimes" includes="onnxruntime-*.aar"/>
                  <patternset includes="classes.jar AndroidManifest.xml"/>
                </unzip>
                <unzip dest="${out}/runtimes/executorch">
                  <fileset dir="${out}/runtimes" includes="executorch-*.aar"/>
                  <patternset includes="classes.jar"/>
                </unzip>
                <unzip dest="${project.build.outputDirectory}">
                  <fileset dir="${out}/runtimes" includes="*/classes.jar"/>
                  <patternset includes="ai/** org/**"/>
                </unzip>
              </target>
            </configuration>
          </execution>
          <!-- The tag of a block in the guide says which file it goes to. -->
          <execution>
            <id>guide</id>
            <phase>generate-test-sources</phase>
            <goals><goal>run</goal></goals>
            <configuration>
              <target>
                <macrodef name="extract">
                  <attribute name="tag"/>
                  <attribute name="to"/>
                  <sequential>
                    <copy file="${repository}/docs/guides/android.md" tofile="${out}/guide/@{to}" overwrite="true" encoding="UTF-8">
                      <filterchain>
                        <tokenfilter>
                          <filetokenizer/>
                          <replaceregex pattern=".*?(?:```@{tag}\r?\n(.*?)```|\z)" replace="\1" flags="gs"/>
                        </tokenfilter>
                      </filterchain>
                    </copy>
                    <fail message="docs/guides/android.md has no @{tag} block">
                      <condition><length file="${out}/guide/@{to}" length="0"/></condition>
                    </fail>
                  </sequential>
                </macrodef>
                <extract tag="kotlin" to="kotlin/Guide.kt"/>
                <extract tag="kt" to="androidx/Work.kt"/>
                <extract tag="java" to="java/Guide.java"/>
              </target>
            </configuration>
          </execution>
          <execution>
            <id>take-back-runtimes</id>
            <phase>process-classes</phase>
            <goals><goal>run</goal></goals>
            <configuration>
              <target>
                <delete dir="${out}/lent"/>
                <move todir="${out}/lent"><fileset dir="${project.build.outputDirectory}" includes="ai/** org/**"/></move>
                <delete><fileset dir="${out}/runtimes" includes="executorch-*.aar executorch/**"/></delete>
              </target>
            </configuration>
          </execution>
          <!-- Shrinks the classes, and compiles the guide against the result, with the oldest Kotlin that apps may use. -->
          <execution>
            <id>shrink</id>
            <phase>prepare-package</phase>
            <goals><goal>run</goal></goals>
            <configuration>
              <target>
                <property name="android" value="${org.robolectric:android-all:jar}"/>
                <property name="kotlin" value="${org.jetbrains.kotlin:kotlin-stdlib:jar}"/>
                <javac srcdir="${executorch.declarations}" destdir="${out}/lent" includeantruntime="false"/>
                <delete dir="${out}/stripped"/>
                <copy todir="${out}/stripped"><fileset dir="${project.build.outputDirectory}"/></copy>
                <java sourcefile="${project.basedir}/src/build/StripInternals.java" classpathref="maven.plugin.classpath" fork="true" failonerror="true">
                  <arg file="${out}/stripped"/>
                </java>
                <delete dir="${out}/shrunk"/>
                <java classname="proguard.ProGuard" classpathref="maven.plugin.classpath" fork="true" failonerror="true">
                  <jvmarg value="-XX:TieredStopAtLevel=1"/>
                  <arg value="-injars '${out}/stripped'"/>
                  <arg value="-outjars '${out}/shrunk'"/>
                  <arg value="-printmapping '${out}/mapping.txt'"/>
                  <arg value="-libraryjars '${out}/lent'"/>
                  <arg value="-libraryjars '${kotlin}'(kotlin/**)"/>
                  <arg value="-libraryjars '${android}'(android/app/*,android/content/**,android/os/*,android/system/*,android/util/*,org/json/*)"/>
                  <arg value="-libraryjars '${java.home}/jmods/java.base.jmod'(java/**,javax/**)"/>
                  <arg value="-include '${project.basedir}/src/build/shrink.pro'"/>
                </java>
                <path id="app"><pathelement path="${out}/shrunk:${kotlin}:${android}"/></path>
                <java classname="org.jetbrains.kotlin.cli.jvm.K2JVMCompiler" classpathref="maven.plugin.classpath" fork="true" failonerror="true">
                  <jvmarg value="-XX:TieredStopAtLevel=1"/>
                  <arg line="-Werror -no-stdlib -no-reflect -classpath"/>
                  <arg pathref="app"/>
                  <arg value="-d"/>
                  <arg file="${out}/guide/classes"/>
                  <arg file="${out}/guide/kotlin"/>
                </java>
                <javac srcdir="${out}/guide/java" destdir="${out}/guide/classes" classpathref="app" includeantruntime="false"/>
              </target>
            </configuration>
          </execution>
        </executions>
        <dependencies>
          <dependency>
            <groupId>com.guardsquare</groupId>
            <artifactId>proguard-base</artifactId>
            <version>${proguard.version}</version>
          </dependency>
          <dependency>
            <groupId>org.ow2.asm</groupId>
            <artifactId>asm-tree</artifactId>
            <version>9.8</version>
          </dependency>
          <dependency>
            <groupId>org.jetbrains.kotlin</groupId>
            <artifactId>kotlin-compiler-embeddable</artifactId>
            <version>${kotlin.library}</version>
          </dependency>
        </dependencies>
      </plugin>
      <plugin>
        <groupId>org.jetbrains.kotlin</groupId>
        <artifactId>kotlin-maven-plugin</artifactId>
        <version>2.2.21</version>
        <executions>
          <execution>
            <id>compile</id>
            <goals><goal>compile</goal></goals>
            <configuration>
              <jvmTarget>1.8</jvmTarget>
              <args>
                <arg>-Werror</arg>
                <arg>-Xexplicit-api=strict</arg>
                <arg>-Xjdk-release=1.8</arg>
                <arg>-Xno-call-assertions</arg>
                <arg>-Xno-param-assertions</arg>
                <arg>-Xno-receiver-assertions</arg>
              </args>
              <sourceDirs>
                <sourceDir>${project.basedir}/src/main/kotlin</sourceDir>
                <sourceDir>${executorch.declarations}</sourceDir>
              </sourceDirs>
            </configuration>
          </execution>
          <execution>
            <id>test-compile</id>
            <phase>process-test-resources</phase>
            <goals><goal>test-compile</goal></goals>
            <configuration>
              <jvmTarget>17</jvmTarget>
              <args><arg>-Werror</arg></args>
              <sourceDirs>
                <sourceDir>${project.basedir}/src/test/kotlin</sourceDir>
              </sourceDirs>
            </configuration>
          </execution>
        </executions>
      </plugin>
      <plugin>
        <artifactId>maven-resources-plugin</artifactId>
        <version>3.3.1</version>
      </plugin>
      <plugin>
        <artifactId>maven-compiler-plugin</artifactId>
        <version>3.14.1</version>
        <configuration>
          <proc>none</proc>
          <showDeprecation>true</showDeprecation>
          <failOnWarning>true</failOnWarning>
        </configuration>
      </plugin>
      <plugin>
        <artifactId>maven-surefire-plugin</artifactId>
        <version>3.5.4</version>
        <configuration>
          <failIfNoTests>true</failIfNoTests>
          <useManifestOnlyJar>false</useManifestOnlyJar>
          <environmentVariables>
            <ORT_DISABLE_TELEMETRY>1</ORT_DISABLE_TELEMETRY>
          </environmentVariables>
          <systemPropertyVariables>
            <shrinkship.repository>${repository}</shrinkship.repository>
          </systemPropertyVariables>
        </configuration>
        <executions>
          <!-- The tests that make only public calls, on the classes that ship. -->
          <execution>
            <id>shipped</id>
            <phase>integration-test</phase>
            <goals><goal>test</goal></goals>
            <configuration>
              <classesDirectory>${out}/shrunk</classesDirectory>
              <reportNameSuffix>shipped</reportNameSuffix>
              <test>*IT</test>
            </configuration>
          </execution>
        </executions>
      </plugin>
      <plugin>
        <artifactId>maven-jar-plugin</artifactId>
        <version>3.4.2</version>
        <configuration>
          <archive><addMavenDescriptor>false</addMavenDescriptor></archive>
        </configuration>
        <executions>
          <execution>
            <id>default-jar</id>
            <configuration><classesDirectory>${out}/shrunk</classesDirectory></configuration>
          </execution>
          <execution>
            <id>debug</id>
            <goals><goal>jar</goal></goals>
            <configuration><classifier>debug</classifier></configuration>
          </execution>
        </executions>
      </plugin>
      <plugin>
        <groupId>org.codehaus.mojo</groupId>
        <artifactId>animal-sniffer-maven-plugin</artifactId>
        <version>1.28</version>
        <executions>
          <execution>
            <phase>process-test-classes</phase>
            <goals><goal>check</goal></goals>
            <configuration>
              <signature>
                <groupId>net.sf.androidscents.signature</groupId>
                <artifactId>android-api-level-24</artifactId>
                <version>7.0_r2</version>
              </signature>
              <!-- Left alone, it would allow everything in the newer Android that the code is compiled against. -->
              <includeDependencies><includeDependency>org.jetbrains.kotlin:*</includeDependency></includeDependencies>
              <ignores>
                <ignore>ai.onnxruntime.*</ignore>
                <ignore>org.pytorch.executorch.*</ignore>
              </ignores>
              <annotations><annotation>dev.shrinkship.AboveApi24</annotation></annotations>
            </configuration>
          </execution>
        </executions>
      </plugin>
      <plugin>
        <artifactId>maven-install-plugin</artifactId>
        <version>3.1.4</version>
      </plugin>
    </plugins>
  </build>

  <profiles>
    <!-- Compiles against ExecuTorch's real classes, in place of the declarations: mvn verify -P executorch -->
    <profile>
      <id>executorch</id>
      <properties>
        <executorch.version>1.6.0</executorch.version>
        <executorch.declarations>${out}/runtimes</executorch.declarations> <!-- which holds no source -->
      </properties>
      <build>
        <plugins>
          <plugin>
            <artifactId>maven-dependency-plugin</artifactId>
            <executions>
              <execution>
                <id>executorch</id>
                <phase>generate-resources</phase>
                <goals><goal>copy</goal></goals>
                <configuration>
                  <artifactItems>
                    <artifactItem>
                      <groupId>org.pytorch</groupId>
                      <artifactId>executorch-android</artifactId>
                      <version>${executorch.version}</version>
                      <type>aar</type>
                    </artifactItem>
                  </artifactItems>
                  <outputDirectory>${out}/runtimes</outputDirectory>
                </configuration>
              </execution>
            </executions>
          </plugin>
        </plugins>
      </build>
    </profile>
    <!-- What needs Google's Maven repository in your settings: the guide's WorkManager code, and Robolectric. -->
    <profile>
      <id>androidx</id>
      <dependencies>
        <dependency>
          <groupId>org.robolectric</groupId>
          <artifactId>robolectric</artifactId>
          <version>4.16</version>
          <scope>test</scope>
        </dependency>
        <dependency>
          <groupId>junit</groupId>
          <artifactId>junit</artifactId>
          <version>4.13.2</version>
          <scope>test</scope>
        </dependency>
        <dependency>
          <groupId>org.junit.vintage</groupId>
          <artifactId>junit-vintage-engine</artifactId>
          <version>5.10.1</version>
          <scope>test</scope>
        </dependency>
      </dependencies>
      <build>
        <plugins>
          <plugin>
            <artifactId>maven-dependency-plugin</artifactId>
            <executions>
              <execution>
                <id>androidx</id>
                <phase>generate-resources</phase>
                <goals><goal>copy</goal></goals>
                <configuration>
                  <artifactItems>
                    <artifactItem>
                      <groupId>androidx.work</groupId>
                      <artifactId>work-runtime</artifactId>
                      <version>2.10.0</version>
                      <type>aar</type>
                    </artifactItem>
                    <artifactItem>
                      <groupId>androidx.test</groupId>
                      <artifactId>monitor</artifactId>
                      <version>1.8.0</version>
                      <type>aar</type>
                    </artifactItem>
                    <artifactItem>
                      <groupId>androidx.test.espresso</groupId>
                      <artifactId>espresso-idling-resource</artifactId>
                      <version>3.7.0</version>
                      <type>aar</type>
                    </artifactItem>
                    <artifactItem>
                      <groupId>org.robolectric</groupId>
                      <artifactId>android-all-instrumented</artifactId>
                      <version>7.0.0_r1-robolectric-r1-i7</version>
                    </artifactItem>
                    <artifactItem>
                      <groupId>org.robolectric</groupId>
                      <artifactId>android-all-instrumented</artifactId>
                      <version>14-robolectric-10818077-i7</version>
                    </artifactItem>
                  </artifactItems>
                  <outputDirectory>${out}/androidx</outputDirectory>
                </configuration>
              </execution>
            </executions>
          </plugin>
          <plugin>
            <artifactId>maven-antrun-plugin</artifactId>
            <executions>
              <execution>
                <id>androidx</id>
                <phase>generate-test-resources</phase>
                <goals><goal>run</goal></goals>
                <configuration>
                  <target>
                    <macrodef name="open">
                      <attribute name="aar"/>
                      <sequential>
                        <unzip dest="${out}/androidx/open"><fileset dir="${out}/androidx" includes="@{aar}-*.aar"/></unzip>
                        <unzip src="${out}/androidx/open/classes.jar" dest="${project.build.testOutputDirectory}"/>
                      </sequential>
                    </macrodef>
                    <open aar="work-runtime"/>
                    <open aar="monitor"/>
                    <open aar="espresso-idling-resource"/>
                  </target>
                </configuration>
              </execution>
            </executions>
          </plugin>
          <plugin>
            <groupId>org.jetbrains.kotlin</groupId>
            <artifactId>kotlin-maven-plugin</artifactId>
            <executions>
              <execution>
                <id>test-compile</id>
                <configuration>
                  <sourceDirs combine.children="append">
                    <sourceDir>${project.basedir}/src/robolectric/kotlin</sourceDir>
                    <sourceDir>${out}/guide/kotlin</sourceDir>
                    <sourceDir>${out}/guide/androidx</sourceDir>
                  </sourceDirs>
                </configuration>
              </execution>
            </executions>
          </plugin>
          <plugin>
            <artifactId>maven-surefire-plugin</artifactId>
            <configuration>
              <excludes><exclude>androidx/**</exclude></excludes>
              <systemPropertyVariables>
                <robolectric.offline>true</robolectric.offline>
                <robolectric.dependency.dir>${out}/androidx</robolectric.dependency.dir>
                <robolectric.conscryptMode>OFF</robolectric.conscryptMode>
              </systemPropertyVariables>
            </configuration>
          </plugin>
        </plugins>
      </build>
    </profile>
  </profiles>
</project>
